from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, check_rank, define, differentiate, like, only_needed, or_nothing

_TENSORS = "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? alibi_slopes"
_OPTIONS = "bool causal, float? scale, SymInt? window, float? softcap, SymInt[]? position_offsets"
_TENSOR_COUNT, _OPTION_COUNT = _TENSORS.count(",") + 1, _OPTIONS.count(",") + 1


@define(f"({_TENSORS}, {_OPTIONS}, bool needs_lse) -> (Tensor, Tensor)")
def attention(launch: Launch, *arguments: Any) -> tuple[Tensor, Tensor]:
    q, _, v, cu_seqlens_q, cu_seqlens_k, _ = tensors = arguments[:_TENSOR_COUNT]
    tokens = ["batch", "length"] if cu_seqlens_q is None and cu_seqlens_k is None else ["tokens"]
    for name, tensor in zip("qkv", tensors):
        check_rank("attention", name, tensor, [*tokens, "heads", "size"])
    y = q.new_empty([*q.shape[:-1], v.shape[-1]])
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if arguments[-1] else None
    launch(_native.attention, *tensors, y, lse, arguments[_TENSOR_COUNT:-1])
    return y, or_nothing(lse, q)


@define(f"({_TENSORS}, Tensor y, Tensor lse, Tensor dy, Tensor? dlse, {_OPTIONS}) -> (Tensor, Tensor, Tensor)")
def attention_backward(launch: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    gradients = tuple(like(t) for t in arguments[:3])
    launch(_native.attention_backward, *arguments[:-_OPTION_COUNT], *gradients, arguments[-_OPTION_COUNT:])
    return gradients


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options, ctx.has_lse = inputs[_TENSOR_COUNT:-1], inputs[-1]
    ctx.save_for_backward(*inputs[:_TENSOR_COUNT], *output)
    ctx.set_materialize_grads(False)
    if not ctx.has_lse:
        ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Context, dy: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    *tensors, y, lse = ctx.saved_tensors
    dy = torch.zeros_like(y) if dy is None else dy
    if not ctx.has_lse:
        lse, dlse = attention(*tensors, *ctx.options, True)[1], None
    found = attention_backward(*tensors, y, lse, dy, dlse, *ctx.options)
    return *only_needed(found, ctx.needs_input_grad), *(None,) * (len(ctx.needs_input_grad) - len(found))


differentiate("attention", _save, _gradients)
