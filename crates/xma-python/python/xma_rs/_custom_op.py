"""Registers a native call with PyTorch, and chooses how each call reaches it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from ._arguments import needs_gradients

_LIBRARY = torch.library.Library("xma_rs", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)

# What autograd hands from forward to backward. It takes any attribute.
Context = Any
# An output that was not asked for is None, or after a trip through the dispatcher an empty tensor.
Outputs = tuple[Any, ...]

REGISTERED: dict[str, "CustomOp"] = {}


class CustomOp:
    """`torch.ops.xma_rs.<name>`, whose `fake` kernel only allocates.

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
        self.with_autograd: Callable[..., Outputs] = kernel
        self.with_transforms: Callable[..., Outputs] = self._dispatch

    def _for_dispatcher(self, kernel: Callable[..., Outputs], arguments: tuple[Any, ...]) -> Any:
        """An op cannot return None, nor a tuple of one or none."""
        outputs = tuple(arguments[0].new_empty(0) if output is None else output for output in kernel(*arguments))
        return outputs if len(outputs) > 1 else next(iter(outputs), None)

    def _dispatch(self, *arguments: Any) -> Outputs:
        outputs = self.op(*arguments)
        return tuple(outputs) if self.outputs > 1 else (outputs,) * self.outputs

    def differentiate(
        self, save: Callable[[Context, tuple[Any, ...], Outputs], None], backward: Callable[..., tuple[Any, ...]]
    ) -> None:
        """Gives the op its gradients: through the dispatcher, past it, and under `torch.func`."""

        def save_dispatched(ctx: Context, inputs: tuple[Any, ...], output: Any) -> None:
            save(ctx, inputs, output if self.outputs > 1 else (output,))

        def forward(ctx: Context, *inputs: Any) -> Outputs:
            outputs = self.kernel(*inputs)
            save(ctx, inputs, outputs)
            return outputs

        def function(**methods: Callable[..., Any]) -> Any:
            members = {name: staticmethod(method) for name, method in (methods | {"backward": backward}).items()}
            return type(f"xma_rs::{self.name}", (torch.autograd.Function,), {**members, "generate_vmap_rule": True})

        torch.library.register_autograd(self.op, backward, setup_context=save_dispatched, lib=_LIBRARY)
        self.with_autograd = function(forward=forward).apply
        # `torch.func` needs this form, which is slower to call.
        self.with_transforms = function(forward=self._dispatch, setup_context=save).apply

    def transformed(self, *arguments: Any) -> Outputs:
        """Goes through the dispatcher, and through any transforms of `torch.func`."""
        is_under_grad = any(t.key() == _functorch.TransformType.Grad for t in _functorch.get_interpreter_stack() or ())
        return (self.with_transforms if is_under_grad else self._dispatch)(*arguments)

    def __call__(self, *arguments: Any) -> Outputs:
        for place, name in self.floats:
            # It would be read as a number, and never learn.
            if isinstance(arguments[place], Tensor) and needs_gradients(arguments[place]):
                raise ValueError(f"{self.name}: `{name}` has requires_grad; expected a constant")
        if torch.compiler.is_compiling():
            if torch._C._are_functorch_transforms_active():
                from ._compiled import transformed

                return transformed(self.name, *arguments)
            return self._dispatch(*arguments)
        if forward_ad._current_level >= 0:
            _refuse_tangents(self.name, arguments)
        if _needs_dispatcher(arguments):
            return self.transformed(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return self.with_autograd(*arguments)
        return self.kernel(*arguments)


def _check_devices(op: str, arguments: Sequence[Any]) -> None:
    """One meta tensor among real ones would otherwise give a real result that nothing wrote."""
    first, *rest = (t for one in arguments for t in (one if isinstance(one, list) else [one]) if isinstance(t, Tensor))
    for other in rest:
        if other.device != first.device:
            raise ValueError(f"{op}: the tensors have devices {first.device} and {other.device}")


def _needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether anything traces, transforms or records ops, or a tensor is more than plain memory."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            if type(argument) not in _PLAIN or argument.is_meta or argument.is_neg() or argument._is_zerotensor():
                return True
            # What `torch.func.vjp` saved stays wrapped after it has returned.
            if _functorch.is_gradtrackingtensor(argument):
                return True
        elif type(argument) is list and _needs_dispatcher(argument):
            return True
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def _refuse_tangents(name: str, arguments: tuple[Any, ...]) -> None:
    """PyTorch would drop them without a word."""
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in arguments):
        raise RuntimeError(f"{name}: forward-mode differentiation is not supported")
