"""The ops that carry a state along sequences.

Each takes its inputs, a state, offsets, one option, the final state's dtype (None for no such state) and whether
backward will follow. It returns the outputs, the final state, and checkpoints that only its backward pass can read.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, check_rank, define, differentiate, like, only_needed, or_nothing

# From the inputs, the axes of a token's output and of a sequence's state.
_Sizes = Callable[..., tuple[Sequence[int], Sequence[int]]]
# From the numbers of tokens and of sequences and the axes of a state, a number of 32-bit words.
_CheckpointLen = Callable[..., int]


def _define_recurrence(
    name: str,
    axes: dict[str, str],
    option: str,
    sizes: _Sizes,
    *,
    reads_outputs: bool = False,
    checkpoint_len: _CheckpointLen | None = None,
) -> Callable[..., Any]:
    """`axes` has each input's axes, where "..." stands for those of the tokens. "?" marks an optional input."""
    count, saves = len(axes), reads_outputs or checkpoint_len is not None
    inputs = ", ".join(f"Tensor{'?' * (text[-1] == '?')} {argument}" for argument, text in axes.items())
    inputs += ", Tensor? state, Tensor? cu_seqlens"
    dense, packed = (
        [(argument, text.rstrip("?").replace("...", tokens).split()) for argument, text in axes.items()]
        for tokens in ("batch length", "tokens")
    )
    # The kernels always write the gradients that have an entry for each token.
    always_written = [text.startswith("...") for text in axes.values()] + [False]
    forward_kernel, backward_kernel = getattr(_native, name), getattr(_native, f"{name}_backward")

    @define(f"({inputs}, {option}, ScalarType? state_dtype, bool trains) -> (Tensor, Tensor, Tensor)", name)
    def forward(launch: Launch, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        *tensors, setting, state_dtype, trains = arguments
        first, cu_seqlens = tensors[0], tensors[-1]
        for (argument, expected), tensor in zip(dense if cu_seqlens is None else packed, tensors):
            if tensor is not None:
                check_rank(name, argument, tensor, expected)
        if cu_seqlens is None:
            tokens, sequences = first.shape[:2], first.shape[0]
        else:
            check_rank(name, "cu_seqlens", cu_seqlens, ["sequences + 1"])
            tokens, sequences = first.shape[:1], torch.sym_max(cu_seqlens.shape[0] - 1, 0)
        output, state = sizes(*tensors[:count])
        y, checkpoints = first.new_empty([*tokens, *output]), None
        final_state = None if state_dtype is None else first.new_empty([sequences, *state], dtype=state_dtype)
        outputs = [y, final_state]
        if checkpoint_len is not None:
            if trains:
                total = tokens[0] * tokens[1] if cu_seqlens is None else tokens[0]
                checkpoints = first.new_empty(checkpoint_len(total, sequences, *state), dtype=torch.int32)
            outputs.append(_as_floats(checkpoints))
        launch(forward_kernel, *tensors, *outputs, setting)
        return y, or_nothing(final_state, first), or_nothing(checkpoints, first)

    @define(
        f"({inputs}, Tensor? saved, Tensor dy, Tensor? dfinal_state, {option}, bool[] needs) "
        f"-> ({', '.join(['Tensor'] * (count + 1))})",
        f"{name}_backward",
    )
    def backward(launch: Launch, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, saved, dy, dfinal_state, setting, needs = arguments
        gradients = [like(t) if needed or always else None for t, needed, always in zip(tensors, needs, always_written)]
        if saves:
            tensors.append(saved if reads_outputs else _as_floats(saved))
        launch(backward_kernel, *tensors, dy, dfinal_state, *gradients, setting)
        return tuple(or_nothing(gradient, dy) for gradient in gradients)

    def save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
        *tensors, ctx.setting, state_dtype, trains = inputs
        y, final_state, checkpoints = output
        ctx.y_shape, ctx.has_final_state = y.shape, state_dtype is not None
        ctx.save_for_backward(*tensors, y if reads_outputs else checkpoints if saves and trains else None)
        ctx.mark_non_differentiable(*([checkpoints] if ctx.has_final_state else [checkpoints, final_state]))
        ctx.set_materialize_grads(False)

    def gradients(ctx: Context, dy: Tensor | None, dfinal_state: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        saved, needs = ctx.saved_tensors, list(ctx.needs_input_grad[: count + 1])
        dy = saved[0].new_zeros(ctx.y_shape) if dy is None else dy
        found = backward(*saved, dy, dfinal_state if ctx.has_final_state else None, ctx.setting, needs)
        return *only_needed(found, needs), *(None,) * 4

    differentiate(name, save, gradients)
    return forward


def _as_floats(checkpoints: Tensor | None) -> Tensor | None:
    """PyTorch holds checkpoints as integers: parts are never written, and anomaly detection would find NaN there."""
    return None if checkpoints is None else checkpoints.view(torch.float32)


def _most(*heads: int) -> int:
    most: int = functools.reduce(max if all(type(count) is int for count in heads) else torch.sym_max, heads)
    return most


def _rnn_sizes(*inputs: Tensor) -> tuple[Sequence[int], Sequence[int]]:
    """Inputs and their weights alternate."""
    heads = _most(*(x.shape[-2] for x in inputs[::2]), *(weight.shape[0] for weight in inputs[1::2]))
    return ((heads, inputs[0].shape[-1]),) * 2


def _matrix_sizes(q: Tensor, k: Tensor, v: Tensor, *more_heads: int) -> tuple[Sequence[int], Sequence[int]]:
    (q_heads, key), (v_heads, value) = q.shape[-2:], v.shape[-2:]
    heads = _most(q_heads, k.shape[-2], v_heads, *more_heads)
    return (heads, value), (heads, key, value)


# A multiple of any interval between checkpoints.
_SPAN = 4096


@functools.cache
def _m2rnn_rates(*state: int) -> tuple[int, int]:
    return _native.m2rnn_checkpoint_len(_SPAN, 0, *state), _native.m2rnn_checkpoint_len(0, 1, *state)


def _m2rnn_checkpoint_len(tokens: int, sequences: int, *state: int) -> int:
    """A bound that is linear in the tokens and the sequences, so that a compiled graph serves any number of them."""
    for_a_span, for_a_sequence = _m2rnn_rates(*map(int, state))
    return tokens * -(-for_a_span // _SPAN) + sequences * for_a_sequence


_QKV = {"q": "... heads key", "k": "... heads key", "v": "... heads value"}
_TOKEN, _WEIGHT = "... heads size", "heads size size"

m2rnn = _define_recurrence(
    "m2rnn",
    _QKV | {"weight": "heads value value", "forget": "... heads"},
    "float? limit",
    lambda q, k, v, weight, forget: _matrix_sizes(q, k, v, weight.shape[0], forget.shape[-1]),
    checkpoint_len=_m2rnn_checkpoint_len,
)
rnn = _define_recurrence("rnn", {"x": _TOKEN, "weight": _WEIGHT}, "float? limit", _rnn_sizes, reads_outputs=True)
gru = _define_recurrence(
    "gru",
    {gate + part: axes for gate in ("", "forget_", "reset_") for part, axes in (("x", _TOKEN), ("weight", _WEIGHT))},
    "float? limit",
    _rnn_sizes,
    reads_outputs=True,
)
linear_attention = _define_recurrence("linear_attention", _QKV, "float? scale", _matrix_sizes)
causal_conv1d = _define_recurrence(
    "causal_conv1d",
    {"x": "... channels", "weight": "channels width", "bias": "channels?"},
    "str activation",
    lambda x, weight, bias: ((x.shape[-1],), (x.shape[-1], _most(weight.shape[1] - 1, 0))),
)
