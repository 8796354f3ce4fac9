from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, define, differentiate, like

OPTIONS = "str reduction, float multiplier, int ignore_index, float label_smoothing, float z_loss, float? softcap"


def new_loss(x: Tensor, labels: Tensor, reduction: str) -> Tensor:
    return x.new_empty(labels.shape if reduction == "none" else (), dtype=torch.float32)


@define(f"(Tensor x, Tensor labels, {OPTIONS}) -> (Tensor, Tensor)")
def cross_entropy(launch: Launch, x: Tensor, labels: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    loss, saved = new_loss(x, labels, options[0]), x.new_empty(2 * labels.numel() + 1, dtype=torch.float32)
    launch(_native.cross_entropy, x, labels, loss, saved, options)
    return loss, saved


@define(f"(Tensor x, Tensor labels, Tensor saved, Tensor dloss, {OPTIONS}) -> Tensor")
def cross_entropy_backward(
    launch: Launch, x: Tensor, labels: Tensor, saved: Tensor, dloss: Tensor, *options: Any
) -> Tensor:
    dx = like(x)
    launch(_native.cross_entropy_backward, x, labels, saved, dloss, dx, options)
    return dx


@define(f"(Tensor x, Tensor labels, float gradient_scale, {OPTIONS}) -> (Tensor, Tensor)")
def cross_entropy_one_pass(
    launch: Launch, x: Tensor, labels: Tensor, gradient_scale: float, *options: Any
) -> tuple[Tensor, Tensor]:
    loss, dx = new_loss(x, labels, options[0]), like(x)
    launch(_native.cross_entropy_one_pass, x, labels, loss, dx, options, gradient_scale)
    return loss, dx


@define(f"(Tensor(a!) x, Tensor labels, float gradient_scale, {OPTIONS}) -> Tensor")
def cross_entropy_in_place(launch: Launch, x: Tensor, labels: Tensor, gradient_scale: float, *options: Any) -> Tensor:
    loss = new_loss(x, labels, options[0])
    launch(_native.cross_entropy_in_place, labels, loss, x, options, gradient_scale)
    torch.autograd.graph.increment_version(x)
    return loss


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, labels, *ctx.options = inputs
    ctx.save_for_backward(x, labels, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Context, dloss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    dx = None if dloss is None else cross_entropy_backward(*ctx.saved_tensors, dloss, *ctx.options)
    return dx, *(None,) * 7


differentiate("cross_entropy", _save, _backward)
