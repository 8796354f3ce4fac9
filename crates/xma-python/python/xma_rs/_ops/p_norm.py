from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, define, differentiate, like


@define("(Tensor x, float p, float multiplier, ScalarType dtype) -> Tensor")
def p_norm(launch: Launch, x: Tensor, p: float, multiplier: float, dtype: torch.dtype) -> Tensor:
    y = x.new_empty(x.shape[:-1], dtype=dtype)
    launch(_native.p_norm, x, y, p, multiplier)
    return y


@define("(Tensor x, Tensor dy, float p, float multiplier) -> Tensor")
def p_norm_backward(launch: Launch, x: Tensor, dy: Tensor, *options: float) -> Tensor:
    dx = like(x)
    launch(_native.p_norm_backward, x, dy, dx, *options)
    return dx


def _save(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *ctx.options, _ = inputs
    ctx.save_for_backward(x)


def _backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    return p_norm_backward(*ctx.saved_tensors, dy, *ctx.options), None, None, None


differentiate("p_norm", _save, _backward)
