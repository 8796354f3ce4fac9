"""Without `w2`, `w1` and `b1` are packed. The gradients of `w1` and `w2` are always made as one, by one product."""

from typing import Any

from torch import Tensor

from .. import _native
from ._define import Context, Launch, check_rank, define, differentiate, like, only_needed, or_nothing

_INPUTS = "Tensor x, Tensor w1, Tensor? b1, Tensor? w2, Tensor? b2, Tensor w3, Tensor? b3"
_OPTIONS = "str activation, bool allow_tf32"


@define(f"({_INPUTS}, bool saves_hidden, {_OPTIONS}) -> (Tensor, Tensor)")
def swiglu_mlp(launch: Launch, *arguments: Any) -> tuple[Tensor, Tensor]:
    x, w3, (saves_hidden, *options) = arguments[0], arguments[5], arguments[7:]
    check_rank("swiglu_mlp", "w3", w3, ["outputs", "inner"])
    y = x.new_empty([*x.shape[:-1], w3.shape[0]])
    hidden = x.new_empty([*x.shape[:-1], 2 * w3.shape[1]]) if saves_hidden else None
    launch(_native.swiglu_mlp, *arguments[:7], y, hidden, *options)
    return y, or_nothing(hidden, x)


@define(f"({_INPUTS}, Tensor hidden, Tensor dy, bool[] needs, {_OPTIONS}) -> ({', '.join(['Tensor'] * 6)})")
def swiglu_mlp_backward(launch: Launch, *arguments: Any) -> tuple[Tensor, ...]:
    x, w1, _, w2, _, w3, _, hidden, dy, needs, *options = arguments
    dx, db1, db2, dw3, db3 = (like(arguments[place]) if needs[place] else None for place in (0, 2, 4, 5, 6))
    dw12 = w1.new_empty([hidden.shape[-1], w1.shape[1]]) if needs[1] or needs[3] else None
    gradients = dx, dw12, db1, db2, dw3, db3
    launch(_native.swiglu_mlp_backward, x, w1, w2, w3, hidden, dy, *gradients, *options)
    return tuple(or_nothing(gradient, x) for gradient in gradients)


def _save(ctx: Context, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.saves_hidden, *ctx.options = inputs[7:]
    ctx.save_for_backward(*inputs[:7], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Context, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * 10
    (*inputs, hidden), needs = ctx.saved_tensors, list(ctx.needs_input_grad[:7])
    if not ctx.saves_hidden:
        hidden = swiglu_mlp(*inputs, True, *ctx.options)[1]
    dx, dw1, db1, db2, dw3, db3 = swiglu_mlp_backward(*inputs, hidden, dy, needs, *ctx.options)
    dw2 = dw1
    if inputs[3] is not None and (needs[1] or needs[3]):
        dw1, dw2 = dw1.tensor_split(2)
    return *only_needed([dx, dw1, db1, dw2, db2, dw3, db3], needs), None, None, None


differentiate("swiglu_mlp", _save, _backward)
