"""The two halves of the experts' MLP. Weights are `[experts, outputs, inputs]`, and the rest is `sort_by_expert`'s.

The first half can apply a named activation. The gradient of its `activated` rows is never stored: the second half
takes `hidden` too, and sends the gradient straight there.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, check_rank, define, differentiate, like, only_needed, or_nothing

_LINEAR = "Tensor x, Tensor weight, Tensor? bias"
_SORTED = "Tensor order, Tensor places, Tensor offsets"
_ACTIVATION = "str? activation, str? layout"


def _output_size(op: str, weight: Tensor, places: Tensor) -> int:
    check_rank(op, "weight", weight, ["experts", "outputs", "inputs"])
    check_rank(op, "experts", places, ["tokens", "top_k"])
    return weight.shape[1]


def _fused(activation: str | None, layout: str | None) -> tuple[str, str | None] | None:
    return None if activation is None else (activation, layout)


def _backward_reads_outputs(x: Tensor, bias: Tensor | None, layout: str | None) -> bool:
    """Hopper's fused pass does without them. A wrong guess costs time or memory only."""
    is_fused = x.is_cuda and x.dtype == torch.bfloat16 and bias is None and layout is not None
    return not is_fused or bool(torch.version.hip) or torch.cuda.get_device_capability(x.device) != (9, 0)


@define(f"({_LINEAR}, {_SORTED}, {_ACTIVATION}, bool keeps_hidden) -> (Tensor, Tensor)")
def up_projection(launch: Launch, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Returns `hidden`, and `activated` if there is an activation."""
    x, weight, _, _, places, _, activation, layout, keeps_hidden = arguments
    rows, size = places.numel(), _output_size("up_projection", weight, places)
    hidden = x.new_empty([rows, size]) if keeps_hidden else None
    activated = None if activation is None else x.new_empty([rows, size if layout is None else size // 2])
    launch(_native.up_projection, *arguments[:6], hidden, activated, _fused(activation, layout))
    return or_nothing(hidden, x), or_nothing(activated, x)


@define(f"({_LINEAR}, {_SORTED}, Tensor dy, bool[] needs) -> (Tensor, Tensor, Tensor)")
def up_projection_backward(launch: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    x, weight, bias, *tensors, needs = arguments
    # The gradient of `x` comes first, so that its scratch is free again before the weight's is allocated.
    dx = like(x) if needs[0] else None
    launch(_native.up_projection_backward, x, weight, *tensors, dx, None, None)
    dweight, dbias = like(weight) if needs[1] else None, like(bias) if needs[2] else None
    launch(_native.up_projection_backward, x, weight, *tensors, None, dweight, dbias)
    return tuple(or_nothing(gradient, x) for gradient in (dx, dweight, dbias))


@define(f"({_LINEAR}, Tensor router_weights, {_SORTED}, Tensor? activated, {_ACTIVATION}) -> (Tensor, Tensor)")
def down_projection(launch: Launch, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Projects `activated`, or without it `x`. Also returns the experts' outputs, if backward reads them."""
    x, weight, bias, *tensors, activated, _, layout = arguments
    places = tensors[2]
    size = _output_size("down_projection", weight, places)
    y, outputs = x.new_empty([places.shape[0], size]), x.new_empty([places.numel(), size])
    launch(_native.down_projection, x if activated is None else activated, weight, bias, *tensors, y, outputs)
    return y, outputs if _backward_reads_outputs(x, bias, layout) else x.new_empty(0)


@define(
    f"({_LINEAR}, Tensor router_weights, {_SORTED}, Tensor outputs, Tensor dy, {_ACTIVATION}, bool[] needs) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
def down_projection_backward(launch: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    *tensors, outputs, dy, activation, layout, needs = arguments
    gradients = [like(tensor) if needed else None for tensor, needed in zip(arguments, needs)]
    kept = outputs if outputs.ndim == 2 else None
    launch(_native.down_projection_backward, *tensors, kept, dy, *gradients, _fused(activation, layout))
    return tuple(or_nothing(gradient, dy) for gradient in gradients)


def _save_up(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.keeps_hidden = inputs[-1]
    ctx.mark_non_differentiable(output[1 if ctx.keeps_hidden else 0])
    ctx.set_materialize_grads(False)


def _up_gradients(ctx: Context, dy: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    if not ctx.keeps_hidden:
        raise RuntimeError("up_projection: it was traced where no input needed a gradient; trace it again")
    if dy is None:
        return (None,) * 9
    needs = list(ctx.needs_input_grad[:3])
    return *only_needed(up_projection_backward(*ctx.saved_tensors, dy, needs), needs), *(None,) * 6


def _save_down(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.activation = inputs[-2:]
    ctx.save_for_backward(*inputs[:-3], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _down_gradients(ctx: Context, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * 10
    needs = list(ctx.needs_input_grad[:4])
    return *only_needed(down_projection_backward(*ctx.saved_tensors, dy, *ctx.activation, needs), needs), *(None,) * 6


differentiate("up_projection", _save_up, _up_gradients)
differentiate("down_projection", _save_down, _down_gradients)
