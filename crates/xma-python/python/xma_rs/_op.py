"""Any op that xma-core declares, with its schema, its fake kernel and its gradients made from that declaration.

A small call takes a few microseconds, so tensors and options travel in tuples, whose places are worked out once.
"""

import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._arguments import may_train, needs_gradients
from ._custom_op import Context, CustomOp, Outputs, saved_tensors

Values = tuple[Any, ...]


def _picker(places: Iterable[int]) -> Callable[[Values], Values]:
    match list(places):
        case []:
            return lambda values: ()
        case [place]:
            return operator.itemgetter(slice(place, place + 1 or None))
        case several:
            return operator.itemgetter(*several)


class Pass:
    """One pass, as a custom op. After its fields come a bit for each wanted output, and a chosen dtype."""

    def __init__(self, name: str, native: _native.Pass) -> None:
        self.types = dict(native.arguments)
        self.places = {field: place for place, field in enumerate(self.types)}
        self.outputs = [output for output, _ in native.outputs]
        self.bits = {output: 1 << place for place, (output, _) in enumerate(native.outputs)}
        self.required = sum(self.bits[output] for output, is_required in native.outputs if is_required)
        updated = [place for place, kind in enumerate(self.types.values()) if "!" in kind]
        schema = ", ".join([*(f"{kind} {field}" for field, kind in native.arguments), "int wanted, ScalarType? dtype"])

        def run_in_place(arguments: Values) -> Outputs:
            outputs = native.run(arguments)
            torch.autograd.graph.increment_version([arguments[i] for i in updated if arguments[i] is not None])
            return outputs

        self.op = CustomOp(name, schema, len(self.bits), run_in_place if updated else native.run, native.allocate)

    def changed(self, arguments: Values, **changes: Any) -> Values:
        values = list(arguments)
        for field, value in changes.items():
            values[self.places[field]] = value
        return tuple(values)


class Op:
    """Is called with its fields, in order or by name, and returns its outputs by name.

    The gradient of `x` is `dx`. A subclass may change what is saved, and how the gradients are made of that.
    """

    def __init__(self, name: str) -> None:
        forward, backward = _native.passes(name)
        self.name, self.forward = name, Pass(name, forward)
        self.places, outputs = self.forward.places, self.forward.outputs
        self.blanks = [(None,) * (len(self.places) - given) for given in range(len(self.places) + 1)]
        self.saved: list[str] = []
        self.is_differentiable = backward is not None
        if backward is None:
            return
        self.backward, unread = Pass(f"{name}_backward", backward), dict(backward.unread)
        self.saved = [output for output in outputs if output in self.backward.types]
        self.constant_outputs = [
            place for place, output in enumerate(outputs) if f"d{output}" not in self.backward.types
        ]
        self.forward.op.differentiate(self.save, self.run_backward)
        self.backward.op.differentiate(self.save_for_second_gradients, self.second_gradients)

        # From forward's arguments and outputs to what is kept; and from that and the gradients to backward's arguments.
        types = self.forward.types | dict.fromkeys(self.saved, "Tensor")
        tensors = [field for field, kind in types.items() if "Tensor" in kind and field not in unread]
        settings = [field for field, kind in types.items() if "Tensor" not in kind]
        self.names = [*self.places, "wanted", "dtype", *outputs]
        self.tensors_of, self.settings_of = (_picker(map(self.names.index, kept)) for kept in (tensors, settings))
        self.kept = [*tensors, *settings, *(f"d{output}" for output in outputs)]
        sources = (unread.get(field, field) for field in self.backward.types)
        self.arranged = _picker(self.kept.index(source) if source in self.kept else -1 for source in sources)
        self.needed = [self.kept.index(output) for output in self.saved if self.backward.types[output] == "Tensor"]
        # For each choice of inputs that need gradients: the outputs that backward makes, and whose each is.
        self.plans: dict[tuple[bool, ...], tuple[int, Callable[[Values], Values]]] = {}

    def __call__(
        self,
        *first: Any,
        also: Collection[str] = (),
        without: Collection[str] = (),
        dtype: torch.dtype | None = None,
        **rest: Any,
    ) -> dict[str, Any]:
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

    def constants(self, outputs: Outputs) -> list[int]:
        """The outputs that have no gradient."""
        return self.constant_outputs

    def save(self, ctx: Context, inputs: Values, outputs: Outputs) -> None:
        values = inputs + outputs
        ctx.settings = self.settings_of(values)
        ctx.save_for_backward(*self.tensors_of(values))
        if len(outputs) > 1:
            constants, first = self.constants(outputs), outputs[0]
            ctx.others = constants, first is not None and 0 not in constants and (first.shape, first.dtype)
            ctx.set_materialize_grads(False)
            if constants:
                ctx.mark_non_differentiable(*[outputs[place] for place in constants if outputs[place] is not None])

    def run_backward(self, ctx: Context, *incoming: Any) -> Values:
        needs = ctx.needs_input_grad
        if len(incoming) > 1:
            constants, like_first = ctx.others
            for place in constants:
                if incoming[place] is not None:
                    incoming = (*incoming[:place], None, *incoming[place + 1 :])
            if incoming[0] is None:
                given = [dy for dy in incoming if dy is not None]
                if not given:
                    return (None,) * len(needs)
                # Only the first output's gradient is ever required.
                if like_first:
                    incoming = (given[0].new_zeros(like_first[0], dtype=like_first[1]), *incoming[1:])
        kept = saved_tensors(ctx) + ctx.settings + incoming + (None,)
        for place in self.needed:
            if kept[place] is None:
                kept = self._with_saved_outputs(kept)
        bits, by_input = self.plans.get(needs) or self._plan(needs)
        return by_input((*self.gradients(ctx, self.arranged(kept), bits), None))

    def gradients(self, ctx: Context, arguments: Values, bits: int) -> Outputs:
        """Backward's outputs, with at least those in `bits`."""
        return self.backward.op.call((*arguments, bits, None))

    def _plan(self, needs: tuple[bool, ...]) -> tuple[int, Callable[[Values], Values]]:
        names = [f"d{field}" if is_needed else "" for field, is_needed in zip(self.names, needs)]
        places = [self.backward.outputs.index(name) if name in self.backward.bits else -1 for name in names]
        bits = self.backward.required | sum(1 << place for place in places if place >= 0)
        return self.plans.setdefault(needs, (bits, _picker(places)))

    def _with_saved_outputs(self, kept: Values) -> Values:
        """Runs forward again, since it was traced where nothing needed a gradient."""
        values = dict(zip(self.kept, kept))
        again = self(*map(values.get, self.places), also=self.saved)
        values |= {output: again[output] for output in self.saved if values[output] is None}
        return (*values.values(), None)

    def save_for_second_gradients(self, ctx: Context, inputs: Values, outputs: Outputs) -> None:
        pass

    def second_gradients(self, ctx: Context, *incoming: Tensor) -> Values:
        raise RuntimeError(f"{self.name}: gradients of gradients are not supported")
