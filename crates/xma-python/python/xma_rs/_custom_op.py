"""Registers a native call with PyTorch, and chooses how each call reaches it."""

import functools
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _functorch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _native
from ._arguments import needs_gradients
from ._native import NEEDS_DISPATCHER, NEEDS_GRADIENTS

_LIBRARY = torch.library.Library("xma_rs", "DEF")

# What autograd hands from forward to backward. It takes any attribute.
Context = Any
# An output that was not asked for is None.
Outputs = tuple[Any, ...]

REGISTERED: dict[str, "CustomOp"] = {}


class CustomOp:
    """`torch.ops.xma_rs.<name>`, whose `fake` kernel only allocates.

    If it has outputs, its last argument but one has a bit for each that is wanted.
    A plain eager call goes straight to the kernel: two trips through the dispatcher cost several times a launch.
    """

    def __init__(
        self, name: str, arguments: str, outputs: int, kernel: Callable[..., Outputs], fake: Callable[..., Outputs]
    ) -> None:
        self.name, self.kernel, self.outputs = name, kernel, outputs
        REGISTERED[name] = self
        schema = f"{name}({arguments}) -> ({', '.join(['Tensor'] * outputs)})"
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, lambda *given: self._for_dispatcher(kernel, given), "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.xma_rs, name).default

        def checked_fake(*given: Any) -> Any:
            _check_devices(name, given)
            return self._for_dispatcher(fake, given)

        torch.library.register_fake(self.op, checked_fake, lib=_LIBRARY)
        declared = enumerate(self.op._schema.arguments)
        self.floats = [(place, argument.name) for place, argument in declared if "float" in str(argument.type)]
        self.float_bits = sum(1 << place for place, _ in self.floats)
        self.record: Callable[[tuple[Any, ...], Outputs], Outputs] = lambda arguments, outputs: outputs
        self.with_transforms: Callable[..., Outputs] = self._dispatch

    def _for_dispatcher(self, kernel: Callable[..., Outputs], arguments: tuple[Any, ...]) -> Any:
        """An op cannot return None, nor a tuple of one or none."""
        outputs = tuple(arguments[0].new_empty(0) if output is None else output for output in kernel(arguments))
        return outputs if len(outputs) > 1 else next(iter(outputs), None)

    def _from_dispatcher(self, returned: Any, wanted: int) -> Outputs:
        outputs = returned if self.outputs > 1 else (returned,) * self.outputs
        return tuple(output if wanted >> place & 1 else None for place, output in enumerate(outputs))

    def _dispatch(self, *arguments: Any) -> Outputs:
        return self._from_dispatcher(self.op(*arguments), arguments[-2])

    def differentiate(
        self, save: Callable[[Context, tuple[Any, ...], Outputs], int], backward: Callable[..., tuple[Any, ...]]
    ) -> None:
        """Gives the op its gradients: through the dispatcher, past it, and under `torch.func`.

        `save` returns a bit for each output that has no gradient.
        """

        def save_and_mark(ctx: Context, inputs: tuple[Any, ...], outputs: Outputs) -> None:
            bits = save(ctx, inputs, outputs)
            if constants := [y for place, y in enumerate(outputs) if y is not None and bits >> place & 1]:
                ctx.mark_non_differentiable(*constants)

        def save_dispatched(ctx: Context, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.wanted = inputs[-2]
            save_and_mark(ctx, inputs, self._from_dispatcher(output, ctx.wanted))

        def backward_dispatched(ctx: Context, *incoming: Any) -> tuple[Any, ...]:
            return backward(ctx, *(dy if ctx.wanted >> place & 1 else None for place, dy in enumerate(incoming)))

        def backward_transformed(ctx: Context, *incoming: Any) -> tuple[Any, ...]:
            return backward(_Unwrapped(ctx), *incoming)

        def function(**methods: Callable[..., Any]) -> Any:
            members = {name: staticmethod(method) for name, method in methods.items()}
            return type(f"xma_rs::{self.name}", (torch.autograd.Function,), {**members, "generate_vmap_rule": True})

        torch.library.register_autograd(self.op, backward_dispatched, setup_context=save_dispatched, lib=_LIBRARY)
        # Both passes skip PyTorch's wrappers, which only look again for transforms and for a `vjp`.
        eager = function(forward=_native.recorded_forward, backward=backward)
        # This binds a native `backward` to its context, with no Python frame.
        eager._backward_cls.apply = property(functools.partial(MethodType, backward))
        apply = super(torch.autograd.Function, eager).apply  # type: ignore[misc]
        self.record = functools.partial(_native.record, apply, save)
        # `torch.func` needs this form, which is slower to call.
        self.with_transforms = function(
            forward=self._dispatch, setup_context=save_and_mark, backward=backward_transformed
        ).apply

    def transformed(self, *arguments: Any) -> Outputs:
        """Goes through the dispatcher, and through any transforms of `torch.func`."""
        is_under_grad = any(t.key() == _functorch.TransformType.Grad for t in _functorch.get_interpreter_stack() or ())
        return (self.with_transforms if is_under_grad else self._dispatch)(*arguments)

    def call(self, arguments: tuple[Any, ...]) -> Outputs:
        if is_compiling():
            self._refuse_learned_numbers(arguments)
            if _are_functorch_transforms_active():
                from ._compiled import transformed

                return transformed(self.name, *arguments)
            return self._dispatch(*arguments)
        needs = _native.needs(arguments, self.float_bits)
        if needs > NEEDS_GRADIENTS:
            self._refuse_learned_numbers(arguments)
            _refuse_tangents(self.name, arguments)
            if needs & NEEDS_DISPATCHER:
                return self.transformed(*arguments)
        outputs = self.kernel(arguments)
        return self.record(arguments, outputs) if needs & NEEDS_GRADIENTS else outputs

    def _refuse_learned_numbers(self, arguments: tuple[Any, ...]) -> None:
        """A tensor would be read as a number, and never learn."""
        for place, name in self.floats:
            if needs_gradients(arguments[place]):
                raise ValueError(f"{self.name}: `{name}` has requires_grad; expected a constant")


class _Unwrapped:
    """A context from `torch.func.vjp`, whose saved tensors stay wrapped after it has returned."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ctx, name)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(t if t is None else _functorch.unwrap_if_dead(t) for t in self.ctx.saved_tensors)


def _check_devices(op: str, arguments: Sequence[Any]) -> None:
    """One meta tensor among real ones would otherwise give a real result that nothing wrote."""
    first, *rest = (t for one in arguments for t in (one if isinstance(one, list) else [one]) if isinstance(t, Tensor))
    for other in rest:
        if other.device != first.device:
            raise ValueError(f"{op}: the tensors have devices {first.device} and {other.device}")


def _refuse_tangents(name: str, arguments: tuple[Any, ...]) -> None:
    """PyTorch would drop them without a word."""
    if forward_ad._current_level < 0:
        return
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in arguments):
        raise RuntimeError(f"{name}: forward-mode differentiation is not supported")
