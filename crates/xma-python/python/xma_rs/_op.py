"""Any op that xma-core declares, with its schema, its fake kernel and its gradients made from that declaration."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._arguments import may_train, needs_gradients
from ._custom_op import Context, CustomOp, Outputs
from ._queues import launch

# Tensors and options, by the names of their fields. The gradient of `x` is `dx`.
Values = dict[str, Any]


class Pass:
    """One pass, as a custom op. After its fields come a bit for each wanted output, and a chosen dtype."""

    def __init__(self, name: str, native: _native.Pass) -> None:
        self.types = dict(native.arguments)
        self.blank: Values = dict.fromkeys(self.types)
        self.bits = {output: 1 << place for place, (output, _) in enumerate(native.outputs)}
        self.required = sum(self.bits[output] for output, is_required in native.outputs if is_required)
        self.updated = [place for place, kind in enumerate(self.types.values()) if "!" in kind]
        schema = ", ".join([*(f"{kind} {field}" for field, kind in native.arguments), "int wanted, ScalarType? dtype"])
        run = functools.partial(launch, name, native.run)

        def run_in_place(*arguments: Any) -> Outputs:
            outputs: Outputs = run(*arguments)
            torch.autograd.graph.increment_version(
                [t for t in map(arguments.__getitem__, self.updated) if t is not None]
            )
            return outputs

        self.op = CustomOp(name, schema, len(self.bits), run_in_place if self.updated else run, native.allocate)

    def __call__(self, values: Values, wanted: Collection[str] = (), dtype: torch.dtype | None = None) -> Values:
        """Returns every output, with None for an optional one that is not `wanted`."""
        arguments = {**self.blank, **values}
        if len(arguments) != len(self.blank):
            raise TypeError(f"{self.op.name}: it has no argument {sorted(values.keys() - self.blank.keys())}")
        bits = self.required
        for output in wanted:
            bits |= self.bits[output]
        return self.named(self.op(*arguments.values(), bits, dtype), bits)

    def named(self, outputs: Outputs, bits: int) -> Values:
        return {name: output if bits & bit else None for (name, bit), output in zip(self.bits.items(), outputs)}


class Op:
    """Is called with its fields, in order or by name, and returns its outputs by name.

    A subclass may change what is kept for backward, and how the gradients are made of that.
    """

    def __init__(self, name: str, *, has_own_gradients: bool = False) -> None:
        forward, backward = _native.passes(name)
        self.name, self.forward = name, Pass(name, forward)
        self.saved: list[str] = []
        self.is_differentiable = has_own_gradients or backward is not None
        if backward is not None:
            self.backward, self.unread = Pass(f"{name}_backward", backward), dict(backward.unread)
            self.saved = [output for output in self.forward.bits if output in self.backward.types]
            self.kept = [field for field in [*self.forward.types, *self.saved] if field not in self.unread]
            self.backward.op.differentiate(self.save_for_second_gradients, self.second_gradients)
        if self.is_differentiable:
            self.forward.op.differentiate(self._save, self._backward)

    def __call__(
        self,
        *first: Any,
        also: Collection[str] = (),
        without: Collection[str] = (),
        dtype: torch.dtype | None = None,
        **rest: Any,
    ) -> Values:
        """Makes the optional outputs in `also`, and those that backward may read, unless they are in `without`."""
        values = dict(zip(self.forward.types, first), **rest)
        if not self.is_differentiable and needs_gradients(*values.values()):
            raise RuntimeError(f"{self.name}: there is no backward pass; call it under torch.no_grad()")
        if self.saved and may_train(*values.values()):
            also = [*also, *(output for output in self.saved if output not in without)]
        return self.forward(values, also, dtype)

    def has_gradient(self, output: str, outputs: Values) -> bool:
        return f"d{output}" in self.backward.types

    def keep(self, values: Values) -> Values:
        """What `gradients` gets, of forward's arguments and outputs."""
        return {field: values[field] for field in self.kept}

    def gradients(self, values: Values, needs: list[str]) -> Mapping[str, Tensor | None]:
        """Makes those in `needs`, from what was kept and the incoming gradients."""
        lacking = [
            output for output in self.saved if values[output] is None and self.backward.types[output] == "Tensor"
        ]
        if lacking:
            # Forward was traced where nothing needed a gradient.
            again = self.forward({field: values.get(field) for field in self.forward.types}, lacking)
            values |= {output: again[output] for output in lacking}
        for field, stand_in in self.unread.items():
            values[field] = None if stand_in is None else values[stand_in]
        return self.backward(values, [gradient for gradient in needs if gradient in self.backward.bits])

    def save_for_second_gradients(self, ctx: Context, inputs: tuple[Any, ...], outputs: Outputs) -> None:
        pass

    def second_gradients(self, ctx: Context, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        raise RuntimeError(f"{self.name}: gradients of gradients are not supported")

    def _save(self, ctx: Context, inputs: tuple[Any, ...], outputs: Outputs) -> None:
        named = self.forward.named(outputs, inputs[-2])
        save_by_name(ctx, self.keep(dict(zip(self.forward.types, inputs), **named)))
        ctx.differentiable = [output is not None and self.has_gradient(name, named) for name, output in named.items()]
        ctx.first_output = outputs[0] is not None and (outputs[0].shape, outputs[0].dtype)
        constants = [t for t, has_gradient in zip(outputs, ctx.differentiable) if t is not None and not has_gradient]
        ctx.mark_non_differentiable(*constants)
        ctx.set_materialize_grads(False)

    def _backward(self, ctx: Context, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        values, needs = saved_by_name(ctx), ctx.needs_input_grad
        used = zip(self.forward.bits, incoming, ctx.differentiable)
        given = {f"d{output}": gradient for output, gradient, counts in used if counts and gradient is not None}
        if not given:
            return (None,) * len(needs)
        if incoming[0] is None and ctx.differentiable[0]:
            shape, dtype = ctx.first_output
            given[f"d{next(iter(self.forward.bits))}"] = next(iter(given.values())).new_zeros(shape, dtype=dtype)
        names = [f"d{field}" if is_needed else "" for field, is_needed in zip([*self.forward.types, "", ""], needs)]
        found = self.gradients(values | given, [name for name in names if name])
        return tuple(found.get(name) for name in names)


def save_by_name(ctx: Context, values: Values) -> None:
    ctx.names = [name for name, value in values.items() if isinstance(value, Tensor)]
    ctx.save_for_backward(*map(values.pop, ctx.names))
    ctx.others = values


def saved_by_name(ctx: Context) -> Values:
    return dict(zip(ctx.names, ctx.saved_tensors), **ctx.others)
