"""The ops whose way through PyTorch is not quite what their declarations give."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._custom_op import Context, CustomOp, Outputs
from ._op import Op, Values, save_by_name, saved_by_name
from ._queues import launch


class _RmsNorm(Op):
    """The sum is kept in place of x and the residual: the next block holds it anyway."""

    def keep(self, values: Values) -> Values:
        kept, residual = super().keep(values), values["residual"]
        if residual is not None:
            kept |= {"x": values["sum"], "residual": None, "x_is_sum": True, "residual_dtype": residual.dtype}
        return kept

    def gradients(self, values: Values, needs: list[str]) -> Mapping[str, Tensor | None]:
        dtype = values.pop("residual_dtype", None)
        if dtype is None:
            return super().gradients(values, needs)
        if values["multiplier"] in (None, 1) and values["dy"].dtype == dtype:
            found = self.backward(values, [gradient for gradient in needs if gradient != "dresidual"])
            return found | {"dresidual": found["dx"]}
        return self.backward(values, needs, dtype)


class _Rope(Op):
    """It is linear, so the gradient of its backward pass is its forward pass."""

    def save_for_second_gradients(self, ctx: Context, inputs: tuple[Any, ...], outputs: Outputs) -> None:
        save_by_name(ctx, {field: value for field, value in zip(self.forward.types, inputs) if field != "x"})

    def second_gradients(self, ctx: Context, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        turned = self(x=incoming[0], **saved_by_name(ctx))["y"]
        fields = [*self.backward.types, "", ""][: len(ctx.needs_input_grad)]
        return tuple(turned if field == "dy" else None for field in fields)


class _Move(Op):
    """Packing and unpacking are each other's backward pass."""

    def __init__(self, name: str, *axes: str) -> None:
        """`axes` names those of `x` before a token's own, as the reverse op does."""
        super().__init__(name, has_own_gradients=True)
        self.axes = axes

    def has_gradient(self, output: str, outputs: Values) -> bool:
        return bool(outputs[output].is_floating_point())

    def keep(self, values: Values) -> Values:
        sizes = dict(zip(self.axes, values["x"].shape))
        return sizes | {"cu_seqlens": values["cu_seqlens"], "padding_side": values["padding_side"]}

    def gradients(self, values: Values, needs: list[str]) -> Mapping[str, Tensor | None]:
        reverse = unpack_sequence if self is pack_sequence else pack_sequence
        return {"dx": reverse(values.pop("dy"), **values)["y"]}


class _UpProjection(Op):
    """The gradient of `activated` is never stored: the second half sends it straight to `hidden`."""

    def has_gradient(self, output: str, outputs: Values) -> bool:
        return output == "hidden" or outputs["hidden"] is None

    def gradients(self, values: Values, needs: list[str]) -> Mapping[str, Tensor | None]:
        if "dactivated" in values:
            raise RuntimeError("up_projection: it was traced where no input needed a gradient; trace it again")
        # The gradient of `x` comes first, so that its scratch is free again before the weight's is allocated.
        dx = self.backward(values, ["dx"])["dx"] if "dx" in needs else None
        others = [gradient for gradient in needs if gradient != "dx"]
        return (self.backward(values, others) if others else {}) | {"dx": dx}


def _sgd(weights: list[Tensor], gradients: list[Tensor], velocities: list[Tensor], *rest: Any) -> Outputs:
    is_first_step, *settings = rest
    launch("sgd", _native.sgd, weights, gradients, velocities, is_first_step, tuple(settings))
    torch.autograd.graph.increment_version([*weights, *velocities])
    return ()


rmsnorm = _RmsNorm("rmsnorm")
rope = _Rope("rope")
pack_sequence = _Move("pack_sequence", "batch", "length")
unpack_sequence = _Move("unpack_sequence", "tokens")
up_projection = _UpProjection("up_projection")
sgd = CustomOp(
    "sgd",
    "Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] velocities, bool is_first_step, float lr, "
    "float weight_decay, float momentum, float dampening, bool nesterov, bool maximize",
    0,
    _sgd,
    lambda *arguments: (),
)
