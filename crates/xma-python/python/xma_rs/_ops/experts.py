"""The two halves of the experts' MLP. Weights are `[experts, outputs, inputs]`, and the rest is `sort_by_expert`'s."""

from typing import Any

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


@define(f"({_LINEAR}, {_SORTED}) -> Tensor")
def up_projection(launch: Launch, *tensors: Any) -> Tensor:
    x, weight, bias, order, places, offsets = tensors
    y: Tensor = x.new_empty([places.numel(), _output_size("up_projection", weight, places)])
    launch(_native.up_projection, x, weight, bias, order, offsets, y, places.shape[1])
    return y


@define(f"({_LINEAR}, {_SORTED}, Tensor dy, bool[] needs) -> (Tensor, Tensor, Tensor)")
def up_projection_backward(launch: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    x, weight, _, order, places, offsets, dy, needs = arguments
    gradients = [like(tensor) if needed else None for tensor, needed in zip(arguments, needs)]
    launch(_native.up_projection_backward, x, weight, order, places, offsets, dy, *gradients, places.shape[1])
    return tuple(or_nothing(gradient, x) for gradient in gradients)


@define(f"({_LINEAR}, Tensor router_weights, {_SORTED}, {_ACTIVATION}) -> (Tensor, Tensor)")
def down_projection(launch: Launch, *arguments: Any) -> tuple[Tensor, Tensor]:
    """Also returns the experts' own outputs, for the gradient of the router's weights."""
    x, weight, bias, router_weights, _, places, offsets, *activation = arguments
    size = _output_size("down_projection", weight, places)
    y, outputs = x.new_empty([places.shape[0], size]), x.new_empty([places.numel(), size])
    launch(_native.down_projection, x, weight, bias, router_weights, places, offsets, y, outputs, _fused(*activation))
    return y, outputs


@define(
    f"({_LINEAR}, Tensor router_weights, {_SORTED}, Tensor outputs, Tensor dy, {_ACTIVATION}, bool[] needs) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
def down_projection_backward(launch: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    x, weight, _, *tensors, activation, layout, needs = arguments
    gradients = [like(tensor) if needed else None for tensor, needed in zip(arguments, needs)]
    launch(_native.down_projection_backward, x, weight, *tensors, *gradients, _fused(activation, layout))
    return tuple(or_nothing(gradient, x) for gradient in gradients)


def _up_gradients(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    needs = list(ctx.needs_input_grad[:3])
    return *only_needed(up_projection_backward(*ctx.saved_tensors, dy, needs), needs), *(None,) * 3


def _save_down(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.activation = inputs[-2:]
    ctx.save_for_backward(*inputs[:-2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _down_gradients(ctx: Context, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * 9
    needs = list(ctx.needs_input_grad[:4])
    return *only_needed(down_projection_backward(*ctx.saved_tensors, dy, *ctx.activation, needs), needs), *(None,) * 5


differentiate("up_projection", lambda ctx, inputs, output: ctx.save_for_backward(*inputs), _up_gradients)
differentiate("down_projection", _save_down, _down_gradients)
