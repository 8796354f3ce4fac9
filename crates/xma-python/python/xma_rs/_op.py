"""Any op that xma-core declares, with its schema, its fake kernel and its gradients made from that declaration.

A small call takes a few microseconds, so tensors and options travel in tuples, whose places are worked out once.
"""

import functools
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._arguments import may_train, needs_gradients
from ._custom_op import Context, CustomOp, Outputs

Values = tuple[Any, ...]


class Pass:
    """One pass, as a custom op. After its fields come a bit for each wanted output, and a chosen dtype."""

    def __init__(self, name: str, native: _native.Pass) -> None:
        self.types = dict(native.arguments)
        self.places = {field: place for place, field in enumerate(self.types)}
        self.outputs = [output for output, _ in native.outputs]
        self.bits = {output: 1 << place for place, (output, _) in enumerate(native.outputs)}
        self.required = sum(self.bits[output] for output, is_required in native.outputs if is_required)
        schema = ", ".join([*(f"{kind} {field}" for field, kind in native.arguments), "int wanted, ScalarType? dtype"])
        self.op = CustomOp(name, schema, len(self.bits), native.run, native.allocate)


class Op:
    """Is called with its fields, in order or by name, and returns its outputs by name.

    The gradient of `x` is `dx`. A subclass may change what is saved, and how the gradients are made of that, with a
    `variant`.
    """

    def __init__(self, name: str) -> None:
        forward, backward = _native.passes(name)
        self.name, self.forward = name, Pass(name, forward)
        self.places, outputs = self.forward.places, self.forward.outputs
        self.blanks = [(None,) * (len(self.places) - given) for given in range(len(self.places) + 1)]
        self.saved: list[str] = []
        self.saved_bits = 0
        self.is_differentiable = backward is not None
        if backward is None:
            return
        self.backward = Pass(f"{name}_backward", backward)
        self.saved = [output for output in outputs if output in self.backward.types]
        self.saved_bits = sum(self.forward.bits[output] for output in self.saved)
        self.variant = functools.partial(_native.Gradients, forward, backward, self.backward.op.call, self._with_saved)
        self.gradients = self.variant()
        self.forward.op.differentiate(self.save, _native.run_backward)
        self.backward.op.differentiate(self.save_for_second_gradients, self.second_gradients)

    def __call__(
        self,
        *first: Any,
        also: Collection[str] = (),
        without: Collection[str] = (),
        dtype: torch.dtype | None = None,
        **rest: Any,
    ) -> dict[str, Any]:
        """Makes the optional outputs in `also`, and those that backward may read, unless they are in `without`."""
        forward, arguments = self.forward, first + self.blanks[len(first)]
        if rest:
            values = list(arguments)
            for field in rest:
                values[self.places[field]] = rest[field]
            arguments = tuple(values)
        if not self.is_differentiable and needs_gradients(*arguments):
            raise RuntimeError(f"{self.name}: there is no backward pass; call it under torch.no_grad()")
        bits = forward.required
        for output in also:
            bits |= forward.bits[output]
        if self.saved_bits & ~bits and may_train(*arguments):
            saved = self.saved_bits
            for output in without:
                saved &= ~forward.bits[output]
            bits |= saved
        return dict(zip(forward.outputs, forward.op.call((*arguments, bits, dtype))))

    def save(self, ctx: Context, inputs: Values, outputs: Outputs) -> int:
        """Returns a bit for each output that has no gradient."""
        return self.gradients.save(ctx, inputs, outputs)

    def _with_saved(self, *arguments: Any) -> Outputs:
        return tuple(self(*arguments, also=self.saved).values())

    def save_for_second_gradients(self, ctx: Context, inputs: Values, outputs: Outputs) -> int:
        return 0

    def second_gradients(self, ctx: Context, *incoming: Tensor) -> Values:
        raise RuntimeError(f"{self.name}: gradients of gradients are not supported")
