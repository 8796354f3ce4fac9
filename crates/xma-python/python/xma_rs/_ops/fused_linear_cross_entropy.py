from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, define, differentiate, like, or_nothing
from .cross_entropy import OPTIONS, new_loss

_INPUTS = "Tensor x, Tensor weight, Tensor labels"
_OPTIONS = f"{OPTIONS}, int scratch_budget, bool allow_tf32, bool frozen_x, bool frozen_weight"


@define(f"({_INPUTS}, bool saves_gradients, {_OPTIONS}) -> (Tensor, Tensor)")
def fused_linear_cross_entropy(
    launch: Launch, x: Tensor, weight: Tensor, labels: Tensor, saves_gradients: bool, *options: Any
) -> tuple[Tensor, Tensor]:
    loss, saved = new_loss(x, labels, options[0]), None
    if saves_gradients:
        parts = [part for part, is_frozen in zip((x, weight), options[-2:], strict=True) if not is_frozen]
        saved = x.new_empty(sum((part.numel() + 63) // 64 * 64 for part in parts) + 1, dtype=torch.float32)
    launch(_native.fused_linear_cross_entropy, x, weight, labels, loss, saved, options[:-4], *options[-4:])
    return loss, or_nothing(saved, x)


@define(f"({_INPUTS}, Tensor? saved, Tensor dloss, bool needs_dx, bool needs_dweight, {_OPTIONS}) -> (Tensor, Tensor)")
def fused_linear_cross_entropy_backward(
    launch: Launch,
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    saved: Tensor | None,
    dloss: Tensor,
    needs_dx: bool,
    needs_dweight: bool,
    *options: Any,
) -> tuple[Tensor, Tensor]:
    dx, dweight = like(x) if needs_dx else None, like(weight) if needs_dweight else None
    tensors = x, weight, labels, saved, dloss, dx, dweight
    launch(_native.fused_linear_cross_entropy_backward, *tensors, options[:-4], *options[-4:])
    return or_nothing(dx, x), or_nothing(dweight, x)


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, labels, saves_gradients, *ctx.options = inputs
    ctx.save_for_backward(x, weight, labels, output[1] if saves_gradients else None)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Context, dloss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dloss is None:
        return (None,) * 14
    needs = ctx.needs_input_grad[:2]
    dx, dweight = fused_linear_cross_entropy_backward(*ctx.saved_tensors, dloss, *needs, *ctx.options)
    return dx if needs[0] else None, dweight if needs[1] else None, *(None,) * 12


differentiate("fused_linear_cross_entropy", _save, _backward)
