"""Defines an op from one function, which allocates its outputs and hands them to a native call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._arguments import needs_gradients
from .._queues import launch

_LIBRARY = torch.library.Library("xma_rs", "DEF")
_PLAIN = (Tensor, torch.nn.Parameter)

_kernels: dict[str, Callable[..., Any]] = {}
_differentiable_kernels: dict[str, Callable[..., Any]] = {}

# What autograd hands from forward to backward. It takes any attribute.
Context = Any


class Launch(Protocol):
    def __call__(self, kernel: Callable[..., None], *arguments: Any) -> None: ...


def _only_check_devices(kernel: Callable[..., None], *arguments: Any) -> None:
    """One meta tensor among real ones would otherwise give a real result that nothing wrote."""
    first, *rest = (t for one in arguments for t in (one if isinstance(one, list) else [one]) if isinstance(t, Tensor))
    for other in rest:
        if other.device != first.device:
            raise ValueError(f"{kernel.__name__}: the tensors have devices {first.device} and {other.device}")


def _needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether anything traces, transforms or records ops, or a tensor is more than plain memory."""
    for argument in arguments:
        if isinstance(argument, Tensor):
            if type(argument) not in _PLAIN or argument.is_meta or argument.is_neg() or argument._is_zerotensor():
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


def define(schema: str, name: str | None = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function takes a `Launch`, then the schema's arguments. With one that runs nothing, it is the fake kernel.

    A plain eager call goes straight to the function: two trips through the dispatcher cost several times a launch.
    """

    given_name = name

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = given_name or function.__name__
        kernel = _kernels[name] = functools.partial(function, launch)
        _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        op = getattr(torch.ops.xma_rs, name).default
        torch.library.register_fake(op, lambda *arguments: function(_only_check_devices, *arguments), lib=_LIBRARY)
        if name.endswith("_backward"):
            differentiate(name, lambda ctx, inputs, output: None, functools.partial(_refuse, name))
        floats = [(place, one.name) for place, one in enumerate(op._schema.arguments) if "float" in str(one.type)]

        def call(*arguments: Any) -> Any:
            for place, argument in floats:
                # It would be read as a number, and never learn.
                if isinstance(arguments[place], Tensor) and needs_gradients(arguments[place]):
                    raise ValueError(f"{name}: `{argument}` has requires_grad; expected a constant")
            if torch.compiler.is_compiling():
                return op(*arguments)
            if forward_ad._current_level >= 0:
                _refuse_tangents(name, arguments)
            if _needs_dispatcher(arguments):
                return op(*arguments)
            if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
                return _differentiable_kernels[name](*arguments)
            return kernel(*arguments)

        return call

    return register


def differentiate(name: str, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Gives an op its gradients, both through the dispatcher and past it."""
    torch.library.register_autograd(f"xma_rs::{name}", backward, setup_context=save, lib=_LIBRARY)
    kernel = _kernels[name]

    def forward(ctx: Context, *inputs: Any) -> Any:
        output = kernel(*inputs)
        save(ctx, inputs, output)
        return output

    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"xma_rs::{name}", (torch.autograd.Function,), passes)
    _differentiable_kernels[name] = function.apply


def _refuse(name: str, ctx: Context, *gradients: Tensor) -> NoReturn:
    raise RuntimeError(f"{name.removesuffix('_backward')}: gradients of gradients are not supported")


def _refuse_tangents(name: str, arguments: tuple[Any, ...]) -> None:
    """PyTorch would drop them without a word."""
    if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in arguments):
        raise RuntimeError(f"{name}: forward-mode differentiation is not supported")


def like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def or_nothing(tensor: Tensor | None, beside: Tensor) -> Tensor:
    """An op cannot return None, so an output that was not asked for is an empty tensor."""
    return beside.new_empty(0) if tensor is None else tensor


def only_needed(gradients: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    return [gradient if needed else None for gradient, needed in zip(gradients, needs)]


def check_rank(op: str, name: str, tensor: Tensor, axes: Sequence[str]) -> None:
    """Enough to size the outputs. The native call checks the rest."""
    if tensor.ndim != len(axes):
        raise ValueError(f"{op}: `{name}` has shape {list(tensor.shape)}; expected [{', '.join(axes)}]")
