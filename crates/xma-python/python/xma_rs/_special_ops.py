"""The ops whose way through PyTorch is not quite what their declarations give."""

from typing import Any

import torch
from torch import Tensor

from . import _native
from ._custom_op import Context, CustomOp, Outputs
from ._op import Op, Values


class _RmsNorm(Op):
    """The sum is kept in place of x and the residual: the next block holds it anyway.

    With nothing to add, an eager call's sum is x itself. A gradient that comes back through it joins the norm's own in
    one kernel.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        kernel, bit, place = self.forward.op.kernel, self.forward.bits["sum"], self.forward.outputs.index("sum")
        residual, multiplier = self.places["residual"], self.places["multiplier"]

        def without_a_copy(arguments: Values) -> Outputs:
            if not arguments[-2] & bit or arguments[residual] is not None or arguments[multiplier] is not None:
                return kernel(arguments)
            outputs = kernel((*arguments[:-2], arguments[-2] & ~bit, arguments[-1]))
            return *outputs[:place], arguments[0], *outputs[place + 1 :]

        self.forward.op.kernel = without_a_copy
        in_place_of_both = {"x": "sum", "residual": None}
        self.from_sum = self.variant(saved=in_place_of_both, flags=["x_is_sum"])
        self.one_gradient = self.variant(saved=in_place_of_both, flags=["x_is_sum"], results={"residual": "dx"})

    def save(self, ctx: Context, inputs: Values, outputs: Outputs) -> int:
        residual = inputs[self.places["residual"]]
        if residual is None:
            return self.gradients.save(ctx, inputs, outputs)
        if inputs[self.places["multiplier"]] in (None, 1) and inputs[0].dtype == residual.dtype:
            return self.one_gradient.save(ctx, inputs, outputs)
        return self.from_sum.save(ctx, inputs, outputs, residual.dtype)


class _Rope(Op):
    """It is linear, so the gradient of its backward pass is its forward pass."""

    def save_for_second_gradients(self, ctx: Context, inputs: Values, outputs: Outputs) -> int:
        ctx.settings = {field: inputs[self.backward.places[field]] for field in self.places if field != "x"}
        ctx.tensor_fields = [field for field in ctx.settings if "Tensor" in self.forward.types[field]]
        ctx.save_for_backward(*map(ctx.settings.pop, ctx.tensor_fields))
        return 0

    def second_gradients(self, ctx: Context, *incoming: Tensor) -> Values:
        turned = self(incoming[0], **dict(zip(ctx.tensor_fields, ctx.saved_tensors)), **ctx.settings)["y"]
        fields = [*self.backward.types, "", ""][: len(ctx.needs_input_grad)]
        return tuple(turned if field == "dy" else None for field in fields)


class _RopeQk(Op):
    """One launch makes both gradients, so an output that the loss does not use is given zeros."""

    def save(self, ctx: Context, inputs: Values, outputs: Outputs) -> int:
        constants = self.gradients.save(ctx, inputs, outputs)
        ctx.set_materialize_grads(True)
        return constants


class _Move(Op):
    """Packing and unpacking are each other's backward pass."""

    def __init__(self, name: str, *axes: str) -> None:
        """`axes` names those of `x` before a token's own, as the reverse op does."""
        super().__init__(name)
        self.axes, self.is_differentiable = axes, True
        self.forward.op.differentiate(self.save, self.run_backward)

    def save(self, ctx: Context, inputs: Values, outputs: Outputs) -> int:
        ctx.settings = dict(zip(self.axes, inputs[0].shape), padding_side=inputs[self.places["padding_side"]])
        ctx.save_for_backward(inputs[self.places["cu_seqlens"]])
        return 0

    def run_backward(self, ctx: Context, *incoming: Any) -> Values:
        reverse = unpack_sequence if self is pack_sequence else pack_sequence
        dx = reverse(incoming[0], cu_seqlens=ctx.saved_tensors[0], **ctx.settings)["y"]
        return dx, *[None] * (len(ctx.needs_input_grad) - 1)


class _SwigluMlp(Op):
    """The gradients of `w1` and `w2` are the halves of one output, so that one product makes both."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.gradients = self.variant(instead=self.in_one_product)

    def in_one_product(self, arguments: Values) -> Outputs:
        backward, bits = self.backward, arguments[-2]
        halves = backward.bits["dw1"] | backward.bits["dw2"]
        if bits & halves != halves:
            return backward.op.call(arguments)
        outputs = backward.op.call((*arguments[:-2], bits & ~halves | backward.bits["dw12"], None))
        found = dict(zip(backward.outputs, outputs))
        found["dw1"], found["dw2"] = found["dw12"].chunk(2)
        return tuple(found.values())


class _UpProjection(Op):
    """The gradient of `activated` is never stored: the second half sends it straight to `hidden`."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        others = sum(self.forward.bits.values()) & ~self.forward.bits["hidden"]
        self.gradients = self.variant(constants=others, instead=self.in_two_calls)
        self.without_hidden = self.variant(constants=0, instead=self.refuse)

    def save(self, ctx: Context, inputs: Values, outputs: Outputs) -> int:
        has_hidden = outputs[self.forward.outputs.index("hidden")] is not None
        return (self.gradients if has_hidden else self.without_hidden).save(ctx, inputs, outputs)

    def refuse(self, arguments: Values) -> Outputs:
        raise RuntimeError("up_projection: it was traced where no input needed a gradient; trace it again")

    def in_two_calls(self, arguments: Values) -> Outputs:
        # The gradient of `x` comes first, so that its scratch is free again before the weight's is allocated.
        fields, bits, dx = arguments[:-2], arguments[-2], self.backward.bits["dx"]
        parts = [self.backward.op.call((*fields, wanted, None)) for wanted in (bits & dx, bits & ~dx) if wanted]
        return tuple(first if first is not None else last for first, last in zip(parts[0], parts[-1]))


def _sgd(arguments: tuple[Any, ...]) -> Outputs:
    weights, gradients, velocities, is_first_step = arguments[:4]
    _native.sgd(weights, gradients, velocities, is_first_step, arguments[4:])
    torch.autograd.graph.increment_version([*weights, *velocities])
    return ()


def _adamw(arguments: tuple[Any, ...]) -> Outputs:
    weights, gradients, exp_avgs, exp_avg_sqs, number = arguments[:5]
    _native.adamw(weights, gradients, exp_avgs, exp_avg_sqs, number, arguments[5:])
    torch.autograd.graph.increment_version([*weights, *exp_avgs, *exp_avg_sqs])
    return ()


rmsnorm = _RmsNorm("rmsnorm")
rope = _Rope("rope")
rope_qk = _RopeQk("rope_qk")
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
adamw = CustomOp(
    "adamw",
    "Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] exp_avgs, Tensor(c!)[] exp_avg_sqs, SymInt step, float lr, "
    "float beta1, float beta2, float eps, float weight_decay",
    0,
    _adamw,
    lambda arguments: (),
).call
