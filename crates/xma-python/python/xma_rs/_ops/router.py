import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, define, differentiate, like


@define("(Tensor logits, SymInt top_k) -> (Tensor, Tensor)")
def route(launch: Launch, logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty([*logits.shape[:-1], top_k], dtype=torch.float32)
    experts = like(weights, torch.int32)
    launch(_native.route, logits, weights, experts, top_k)
    return weights, experts


@define("(Tensor logits, Tensor experts, Tensor dweights) -> Tensor")
def route_backward(launch: Launch, logits: Tensor, experts: Tensor, dweights: Tensor) -> Tensor:
    dlogits = like(logits)
    launch(_native.route_backward, logits, experts, dweights, dlogits, experts.shape[-1])
    return dlogits


@define("(Tensor logits, Tensor experts) -> Tensor")
def router_loss(launch: Launch, logits: Tensor, experts: Tensor) -> Tensor:
    losses = logits.new_empty(2, dtype=torch.float32)
    launch(_native.router_loss, logits, experts, losses)
    return losses


@define("(Tensor logits, Tensor experts, Tensor dlosses) -> Tensor")
def router_loss_backward(launch: Launch, logits: Tensor, experts: Tensor, dlosses: Tensor) -> Tensor:
    dlogits = like(logits)
    launch(_native.router_loss_backward, logits, experts, dlosses, dlogits)
    return dlogits


@define("(Tensor experts, SymInt count) -> (Tensor, Tensor, Tensor)")
def sort_by_expert(launch: Launch, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The choice at each sorted place, the place of each choice, and the experts' offsets."""
    places = like(experts, torch.int32)
    order, offsets = places.new_empty(experts.numel()), places.new_empty(count + 1)
    launch(_native.sort_by_expert, experts, order, places, offsets)
    return order, places, offsets


def _save_route(ctx: Context, inputs: tuple[Tensor, int], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _route_gradients(ctx: Context, dweights: Tensor | None, _: None) -> tuple[Tensor | None, None]:
    return None if dweights is None else route_backward(*ctx.saved_tensors, dweights), None


differentiate("route", _save_route, _route_gradients)
differentiate(
    "router_loss",
    lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    lambda ctx, dlosses: (router_loss_backward(*ctx.saved_tensors, dlosses), None),
)
