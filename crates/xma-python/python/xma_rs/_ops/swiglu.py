import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, define, differentiate, like


@define("(Tensor gate, Tensor up, str activation) -> Tensor")
def swiglu(launch: Launch, gate: Tensor, up: Tensor, activation: str) -> Tensor:
    y = like(gate, torch.promote_types(gate.dtype, up.dtype))
    launch(_native.swiglu, gate, up, y, activation)
    return y


@define("(Tensor gate, Tensor up, Tensor dy, str activation) -> (Tensor, Tensor)")
def swiglu_backward(launch: Launch, gate: Tensor, up: Tensor, dy: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    dgate, dup = like(gate), like(up)
    launch(_native.swiglu_backward, gate, up, dy, dgate, dup, activation)
    return dgate, dup


@define("(Tensor x, str layout, str activation) -> Tensor")
def swiglu_packed(launch: Launch, x: Tensor, *options: str) -> Tensor:
    y = x.new_empty([*x.shape[:-1], x.shape[-1] // 2] if x.ndim else [])
    launch(_native.swiglu_packed, x, y, *options)
    return y


@define("(Tensor x, Tensor dy, str layout, str activation) -> Tensor")
def swiglu_packed_backward(launch: Launch, x: Tensor, dy: Tensor, *options: str) -> Tensor:
    dx = like(x)
    launch(_native.swiglu_packed_backward, x, dy, dx, *options)
    return dx


def _save(ctx: Context, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    gate, up, ctx.activation = inputs
    ctx.save_for_backward(gate, up)


def _backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    return *swiglu_backward(*ctx.saved_tensors, dy, ctx.activation), None


def _save_packed(ctx: Context, inputs: tuple[Tensor, str, str], output: Tensor) -> None:
    x, *ctx.options = inputs
    ctx.save_for_backward(x)


def _backward_packed(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    return swiglu_packed_backward(*ctx.saved_tensors, dy, *ctx.options), None, None


differentiate("swiglu", _save, _backward)
differentiate("swiglu_packed", _save_packed, _backward_packed)
