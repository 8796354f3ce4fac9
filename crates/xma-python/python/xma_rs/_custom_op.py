"""Registers a native call with PyTorch, and chooses how each call reaches it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _any_requires_grad,
    _are_functorch_transforms_active,
    _functorch,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ._arguments import needs_gradients

_LIBRARY = torch.library.Library("xma_rs", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)
_SETTINGS = frozenset([type(None), bool, int, float, str])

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
        self.with_autograd: Callable[..., Outputs] = lambda *arguments: kernel(arguments)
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
        self, save: Callable[[Context, tuple[Any, ...], Outputs], None], backward: Callable[..., tuple[Any, ...]]
    ) -> None:
        """Gives the op its gradients: through the dispatcher, past it, and under `torch.func`."""

        def save_dispatched(ctx: Context, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.wanted = inputs[-2]
            save(ctx, inputs, self._from_dispatcher(output, ctx.wanted))

        def backward_dispatched(ctx: Context, *incoming: Any) -> tuple[Any, ...]:
            return backward(ctx, *(dy if ctx.wanted >> place & 1 else None for place, dy in enumerate(incoming)))

        def save_transformed(ctx: Context, inputs: tuple[Any, ...], outputs: Outputs) -> None:
            ctx.was_transformed = True
            save(ctx, inputs, outputs)

        def forward(ctx: Context, *inputs: Any) -> Outputs:
            outputs = self.kernel(inputs)
            save(ctx, inputs, outputs)
            return outputs

        def function(**methods: Callable[..., Any]) -> Any:
            members = {name: staticmethod(method) for name, method in (methods | {"backward": backward}).items()}
            return type(f"xma_rs::{self.name}", (torch.autograd.Function,), {**members, "generate_vmap_rule": True})

        torch.library.register_autograd(self.op, backward_dispatched, setup_context=save_dispatched, lib=_LIBRARY)
        # Both passes skip PyTorch's wrappers, which only look again for transforms and for a `vjp`.
        eager = function(forward=forward)
        eager._backward_cls.apply = lambda ctx, *incoming: backward(ctx, *incoming)
        self.with_autograd = super(torch.autograd.Function, eager).apply  # type: ignore[misc]
        # `torch.func` needs this form, which is slower to call.
        self.with_transforms = function(forward=self._dispatch, setup_context=save_transformed).apply

    def transformed(self, *arguments: Any) -> Outputs:
        """Goes through the dispatcher, and through any transforms of `torch.func`."""
        is_under_grad = any(t.key() == _functorch.TransformType.Grad for t in _functorch.get_interpreter_stack() or ())
        return (self.with_transforms if is_under_grad else self._dispatch)(*arguments)

    def call(self, arguments: tuple[Any, ...]) -> Outputs:
        has_gradients = is_grad_enabled()
        for place, name in self.floats if has_gradients else ():
            # It would be read as a number, and never learn.
            if type(arguments[place]) not in _SETTINGS and needs_gradients(arguments[place]):
                raise ValueError(f"{self.name}: `{name}` has requires_grad; expected a constant")
        if is_compiling():
            if _are_functorch_transforms_active():
                from ._compiled import transformed

                return transformed(self.name, *arguments)
            return self._dispatch(*arguments)
        if forward_ad._current_level >= 0:
            _refuse_tangents(self.name, arguments)
        if _needs_dispatcher(arguments):
            return self.transformed(*arguments)
        if has_gradients and _any_requires_grad(*arguments):
            return self.with_autograd(*arguments)
        return self.kernel(arguments)


def saved_tensors(ctx: Context) -> tuple[Any, ...]:
    """What `torch.func.vjp` saved stays wrapped after it has returned."""
    tensors: tuple[Any, ...] = ctx.saved_tensors
    if getattr(ctx, "was_transformed", False):
        return tuple(t if t is None else _functorch.unwrap_if_dead(t) for t in tensors)
    return tensors


def _check_devices(op: str, arguments: Sequence[Any]) -> None:
    """One meta tensor among real ones would otherwise give a real result that nothing wrote."""
    first, *rest = (t for one in arguments for t in (one if isinstance(one, list) else [one]) if isinstance(t, Tensor))
    for other in rest:
        if other.device != first.device:
            raise ValueError(f"{op}: the tensors have devices {first.device} and {other.device}")


def _needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether anything traces, transforms or records ops, or a tensor is more than plain memory."""
    for argument in arguments:
        kind = type(argument)
        if kind in _SETTINGS:
            continue
        if kind in _PLAIN:
            if argument.is_meta or argument.is_neg() or argument._is_zerotensor():
                return True
        elif isinstance(argument, Tensor) or (kind is list and _needs_dispatcher(argument)):
            return True
    return bool(
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or _is_tracing()
        or _profiler_enabled()
    )


def _refuse_tangents(name: str, arguments: tuple[Any, ...]) -> None:
    """PyTorch would drop them without a word."""
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in arguments):
        raise RuntimeError(f"{name}: forward-mode differentiation is not supported")
