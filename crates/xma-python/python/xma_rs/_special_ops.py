"""The ops whose way through PyTorch is not quite what their declarations give."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._custom_op import Context, CustomOp, Outputs, saved_tensors
from ._op import Op, Values
from ._queues import launch


class _RmsNorm(Op):
    """The sum is kept in place of x and the residual: the next block holds it anyway."""

    def keep(self, values: Values) -> torch.dtype | None:
        residual: Tensor | None = values["residual"]
        if residual is None:
            return None
        values["x"], values["residual"] = values["sum"], None
        return residual.dtype

    def gradients(self, values: Values, needs: list[str], note: Any) -> Mapping[str, Tensor | None]:
        if note is None:
            return super().gradients(values, needs, note)
        values["x_is_sum"] = True
        if values["multiplier"] in (None, 1) and values["dy"].dtype == note:
            found = self.backward(values, [gradient for gradient in needs if gradient != "dresidual"])
            found["dresidual"] = found["dx"]
            return found
        return self.backward(values, needs, note)


class _Rope(Op):
    """It is linear, so the gradient of its backward pass is its forward pass."""

    def save_for_second_gradients(self, ctx: Context, inputs: tuple[Any, ...], outputs: Outputs) -> None:
        values = dict(zip(self.forward.types, inputs))
        ctx.save_for_backward(*self.tensors_of(values))
        ctx.settings = self.settings_of(values)

    def second_gradients(self, ctx: Context, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        values = dict(zip(self.backward_names, saved_tensors(ctx) + ctx.settings), x=incoming[0])
        turned = self.forward(values)["y"]
        fields = [*self.backward.types, "", ""][: len(ctx.needs_input_grad)]
        return tuple(turned if field == "dy" else None for field in fields)


class _Move(Op):
    """Packing and unpacking are each other's backward pass."""

    def __init__(self, name: str, *axes: str) -> None:
        """`axes` names those of `x` before a token's own, as the reverse op does."""
        super().__init__(name, has_own_gradients=True)
        self.axes = axes

    def constants(self, values: Values) -> list[str]:
        return [] if values["y"].is_floating_point() else ["y"]

    def keep(self, values: Values) -> Values:
        sizes, values["x"] = values["x"].shape, None
        return dict(zip(self.axes, sizes))

    def gradients(self, values: Values, needs: list[str], note: Any) -> Mapping[str, Tensor | None]:
        reverse = unpack_sequence if self is pack_sequence else pack_sequence
        return {"dx": reverse.forward(values | note | {"x": values["dy"]})["y"]}


class _SwigluMlp(Op):
    """The gradients of `w1` and `w2` are the halves of one output, so that one product makes both."""

    def gradients(self, values: Values, needs: list[str], note: Any) -> Mapping[str, Tensor | None]:
        if "dw1" not in needs or "dw2" not in needs:
            return super().gradients(values, needs, note)
        others = [gradient for gradient in needs if gradient not in ("dw1", "dw2")]
        found: Values = dict(super().gradients(values, [*others, "dw12"], note))
        found["dw1"], found["dw2"] = found["dw12"].chunk(2)
        return found


class _UpProjection(Op):
    """The gradient of `activated` is never stored: the second half sends it straight to `hidden`."""

    def constants(self, values: Values) -> list[str]:
        return [] if values["hidden"] is None else [output for output in self.forward.bits if output != "hidden"]

    def gradients(self, values: Values, needs: list[str], note: Any) -> Mapping[str, Tensor | None]:
        if values["dactivated"] is not None:
            raise RuntimeError("up_projection: it was traced where no input needed a gradient; trace it again")
        # The gradient of `x` comes first, so that its scratch is free again before the weight's is allocated.
        dx = self.backward(values, ["dx"])["dx"] if "dx" in needs else None
        others = [gradient for gradient in needs if gradient != "dx"]
        return (self.backward(values, others) if others else {}) | {"dx": dx}


def _sgd(arguments: tuple[Any, ...]) -> Outputs:
    weights, gradients, velocities, is_first_step = arguments[:4]

    def step(queue: _native.Queue, settings: Any) -> None:
        _native.sgd(queue, weights, gradients, velocities, is_first_step, settings)

    launch("sgd", step, weights[0], arguments[4:])
    torch.autograd.graph.increment_version([*weights, *velocities])
    return ()


rmsnorm = _RmsNorm("rmsnorm")
rope = _Rope("rope")
pack_sequence = _Move("pack_sequence", "batch", "length")
unpack_sequence = _Move("unpack_sequence", "tokens")
swiglu_mlp = _SwigluMlp("swiglu_mlp")
up_projection = _UpProjection("up_projection")
sgd = CustomOp(
    "sgd",
    "Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] velocities, bool is_first_step, float lr, "
    "float weight_decay, float momentum, float dampening, bool nesterov, bool maximize",
    0,
    _sgd,
    lambda arguments: (),
).call
