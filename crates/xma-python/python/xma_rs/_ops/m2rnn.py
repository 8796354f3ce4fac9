import functools
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, define, differentiate, like, or_nothing

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor weight, Tensor forget, Tensor? state, Tensor? cu_seqlens"


# Each tensor's axes, where "..." stands for those of the tokens.
_AXES = {
    "q": ["...", "heads", "key"],
    "k": ["...", "heads", "key"],
    "v": ["...", "heads", "value"],
    "weight": ["heads", "value", "value"],
    "forget": ["...", "heads"],
    "cu_seqlens": ["sequences + 1"],
}


def _check_ranks(*tensors: Tensor | None) -> None:
    """Enough to size the outputs. The native call checks the rest."""
    is_dense = tensors[-1] is None
    for (name, axes), tensor in zip(_AXES.items(), tensors):
        if tensor is not None and tensor.ndim != len(axes) + (is_dense and axes[0] == "..."):
            expected = ", ".join(axes).replace("...", "batch, length" if is_dense else "tokens")
            raise ValueError(f"m2rnn: `{name}` has shape {list(tensor.shape)}; expected [{expected}]")


@define(f"({_INPUTS}, float? limit, ScalarType state_dtype, bool saves_checkpoints) -> (Tensor, Tensor, Tensor)")
def m2rnn(launch: Launch, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v, weight, forget, state, cu_seqlens, limit, state_dtype, saves_checkpoints = arguments
    _check_ranks(q, k, v, weight, forget, cu_seqlens)
    *tokens, q_heads, key = q.shape
    *_, v_heads, value = v.shape
    heads = functools.reduce(torch.sym_max, (q_heads, k.shape[-2], v_heads, weight.shape[0], forget.shape[-1]))
    sequences = tokens[0] if cu_seqlens is None else torch.sym_max(cu_seqlens.shape[0] - 1, 0)
    y = q.new_empty([*tokens, heads, value])
    final_state, checkpoints = q.new_empty([sequences, heads, key, value], dtype=state_dtype), None
    if saves_checkpoints:
        count = tokens[0] * tokens[1] if cu_seqlens is None else tokens[0]
        # The kernel leaves some slots unwritten, and an op's outputs must depend on its inputs alone.
        slots = count // _native.CHECKPOINT_INTERVAL + sequences
        checkpoints = q.new_zeros([slots, heads, key, value], dtype=torch.float32)
    launch(_native.m2rnn, q, k, v, weight, forget, state, cu_seqlens, y, final_state, checkpoints, limit)
    return y, final_state, or_nothing(checkpoints, q)


@define(
    f"({_INPUTS}, Tensor? checkpoints, Tensor dy, Tensor? dfinal_state, float? limit, bool needs_dweight, "
    "bool needs_dstate) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def m2rnn_backward(launch: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    *inputs, limit, needs_dweight, needs_dstate = arguments
    q, k, v, weight, forget, state = inputs[:6]
    dweight, dstate = like(weight) if needs_dweight else None, like(state) if needs_dstate else None
    gradients = like(q), like(k), like(v), dweight, like(forget), dstate
    launch(_native.m2rnn_backward, *inputs, *gradients, limit)
    return tuple(or_nothing(gradient, q) for gradient in gradients)


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.limit, _, saves_checkpoints = inputs
    ctx.y_shape = output[0].shape
    ctx.save_for_backward(*tensors, output[2] if saves_checkpoints else None)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _backward(ctx: Context, dy: Tensor | None, dfinal_state: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    saved, needs = ctx.saved_tensors, ctx.needs_input_grad[:6]
    dy = saved[0].new_zeros(ctx.y_shape) if dy is None else dy
    gradients = m2rnn_backward(*saved, dy, dfinal_state, ctx.limit, needs[3], needs[5])
    return *(gradient if needed else None for gradient, needed in zip(gradients, needs)), *(None,) * 4


differentiate("m2rnn", _save, _backward)
