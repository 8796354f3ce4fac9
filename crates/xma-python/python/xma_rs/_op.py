"""Any op that xma-core declares, with its schema, its fake kernel and its gradients made from that declaration.

A small call takes a few microseconds, so whatever follows from the declaration alone is worked out once.
"""

import functools
import operator
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._arguments import may_train, needs_gradients
from ._custom_op import Context, CustomOp, Outputs, saved_tensors
from ._queues import launch

# Tensors and options, by the names of their fields. The gradient of `x` is `dx`.
Values = dict[str, Any]


class Pass:
    """One pass, as a custom op. After its fields come a bit for each wanted output, and a chosen dtype."""

    def __init__(self, name: str, native: _native.Pass) -> None:
        self.types = dict(native.arguments)
        self.bits = {output: 1 << place for place, (output, _) in enumerate(native.outputs)}
        self.required = sum(self.bits[output] for output, is_required in native.outputs if is_required)
        updated = [place for place, kind in enumerate(self.types.values()) if "!" in kind]
        schema = ", ".join([*(f"{kind} {field}" for field, kind in native.arguments), "int wanted, ScalarType? dtype"])
        kernel = native.run

        def run(arguments: tuple[Any, ...]) -> Outputs:
            outputs: Outputs = launch(name, kernel, arguments[0], arguments)
            if updated:
                torch.autograd.graph.increment_version([arguments[i] for i in updated if arguments[i] is not None])
            return outputs

        self.op = CustomOp(name, schema, len(self.bits), run, native.allocate)

    def __call__(self, values: Values, wanted: Collection[str] = (), dtype: torch.dtype | None = None) -> Values:
        """Returns every output, with None for an optional one that is not `wanted`."""
        bits = self.required
        for output in wanted:
            bits |= self.bits[output]
        return dict(zip(self.bits, self.op.call((*map(values.get, self.types), bits, dtype))))


class Op:
    """Is called with its fields, in order or by name, and returns its outputs by name.

    A subclass may change what is kept for backward, and how the gradients are made of that.
    """

    def __init__(self, name: str, *, has_own_gradients: bool = False) -> None:
        forward, backward = _native.passes(name)
        self.name, self.forward = name, Pass(name, forward)
        self.places = {field: place for place, field in enumerate(self.forward.types)}
        self.blanks = [(None,) * (len(self.places) - given) for given in range(len(self.places) + 1)]
        self.saved: list[str] = []
        self.constant_outputs: list[str] = []
        self.unread: dict[str, str | None] = {}
        self.is_differentiable = has_own_gradients or backward is not None
        if backward is not None:
            self.backward, self.unread = Pass(f"{name}_backward", backward), dict(backward.unread)
            self.saved = [output for output in self.forward.bits if output in self.backward.types]
            self.constant_outputs = [output for output in self.forward.bits if f"d{output}" not in self.backward.types]
            self.backward.op.differentiate(self.save_for_second_gradients, self.second_gradients)
        if self.is_differentiable:
            self.forward.op.differentiate(self._save, self._backward)
        types = self.forward.types | dict.fromkeys(self.saved, "Tensor")
        tensors = [field for field, kind in types.items() if "Tensor" in kind and field not in self.unread]
        settings = [field for field, kind in types.items() if "Tensor" not in kind]
        self.tensors_of, self.settings_of = _picker(tensors), _picker(settings)
        self.forward_names = [*self.forward.types, "wanted", "dtype", *self.forward.bits]
        self.backward_names = [*tensors, *settings, *(f"d{output}" for output in self.forward.bits)]

    def __call__(
        self,
        *first: Any,
        also: Collection[str] = (),
        without: Collection[str] = (),
        dtype: torch.dtype | None = None,
        **rest: Any,
    ) -> Values:
        """Makes the optional outputs in `also`, and those that backward may read, unless they are in `without`."""
        forward, arguments = self.forward, [*first, *self.blanks[len(first)]]
        for field in rest:
            arguments[self.places[field]] = rest[field]
        if not self.is_differentiable and needs_gradients(*arguments):
            raise RuntimeError(f"{self.name}: there is no backward pass; call it under torch.no_grad()")
        bits = forward.required
        for output in also:
            bits |= forward.bits[output]
        for output in self.saved:
            if not bits & forward.bits[output] and output not in without and may_train(*arguments):
                bits |= forward.bits[output]
        return dict(zip(forward.bits, forward.op.call((*arguments, bits, dtype))))

    def constants(self, values: Values) -> list[str]:
        """The outputs that have no gradient."""
        return self.constant_outputs

    def keep(self, values: Values) -> Any:
        """May change forward's arguments and outputs before they are kept. What it returns goes to `gradients`."""

    def gradients(self, values: Values, needs: list[str], note: Any) -> Mapping[str, Tensor | None]:
        """Makes those in `needs`, from what was kept and the incoming gradients."""
        for output in self.saved:
            if values[output] is None and self.backward.types[output] == "Tensor":
                # Forward was traced where nothing needed a gradient.
                again = self.forward(values, self.saved)
                values |= {output: again[output] for output in self.saved if values[output] is None}
        for field, stand_in in self.unread.items():
            values[field] = stand_in and values[stand_in]
        return self.backward(values, needs)

    def save_for_second_gradients(self, ctx: Context, inputs: tuple[Any, ...], outputs: Outputs) -> None:
        pass

    def second_gradients(self, ctx: Context, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        raise RuntimeError(f"{self.name}: gradients of gradients are not supported")

    def _save(self, ctx: Context, inputs: tuple[Any, ...], outputs: Outputs) -> None:
        values = dict(zip(self.forward_names, inputs + outputs))
        constants, first, like_first = self.constants(values), outputs[0], None
        if constants:
            ctx.mark_non_differentiable(*[values[output] for output in constants if values[output] is not None])
        if len(outputs) - len(constants) > 1:
            # An unused output's gradient is left out. Only the first's must then be made, of zeros.
            like_first = first is not None and (first.shape, first.dtype)
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
        ctx.kept = self.keep(values), self.settings_of(values), constants, like_first
        ctx.save_for_backward(*self.tensors_of(values))

    def _backward(self, ctx: Context, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        note, settings, constants, like_first = ctx.kept
        names, needs = _gradient_names(self, ctx.needs_input_grad)
        values = dict(zip(self.backward_names, saved_tensors(ctx) + settings + incoming))
        for output in constants:
            values["d" + output] = None
        if incoming[0] is None:
            given = [dy for output in self.forward.bits if (dy := values[f"d{output}"]) is not None]
            if not given:
                return (None,) * len(names)
            if like_first:
                values[f"d{next(iter(self.forward.bits))}"] = given[0].new_zeros(like_first[0], dtype=like_first[1])
        return tuple(map(self.gradients(values, needs, note).get, names))


def _picker(names: list[str]) -> Callable[[Values], tuple[Any, ...]]:
    return operator.itemgetter(*names) if len(names) > 1 else lambda values: (values[names[0]],) if names else ()


@functools.cache
def _gradient_names(op: Op, are_needed: tuple[bool, ...]) -> tuple[list[str], list[str]]:
    """A name for each input, empty if its gradient is not needed; and those that the backward pass can make."""
    names = [f"d{field}" if is_needed else "" for field, is_needed in zip(op.forward_names, are_needed)]
    return names, [name for name in names if name in op.backward.bits] if hasattr(op, "backward") else []
