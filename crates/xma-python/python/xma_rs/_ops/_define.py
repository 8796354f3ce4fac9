"""Defines an op from one function, which allocates its outputs and hands them to a native call."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from .._queues import launch

_LIBRARY = torch.library.Library("xma_rs", "DEF")

# What autograd hands from forward to backward. It takes any attribute.
Context = Any


class Launch(Protocol):
    def __call__(self, kernel: Callable[..., None], first: Tensor, *rest: Any) -> None: ...


def _only_check_devices(kernel: Callable[..., None], first: Tensor, *rest: Any) -> None:
    """One meta tensor among real ones would otherwise give a real result that nothing wrote."""
    for other in rest:
        if isinstance(other, Tensor) and other.device != first.device:
            raise ValueError(f"{kernel.__name__}: the tensors have devices {first.device} and {other.device}")


def define(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The function takes a `Launch`, then the schema's arguments. With one that runs nothing, it is the fake kernel.

    `torch.library.custom_op` would do, but it checks each call's outputs for aliases, which costs more than a launch.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        name = function.__name__
        _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _LIBRARY.impl(name, functools.partial(function, launch), "CompositeExplicitAutograd")
        op: Callable[..., Any] = getattr(torch.ops.xma_rs, name).default
        torch.library.register_fake(f"xma_rs::{name}", lambda *args: function(_only_check_devices, *args), lib=_LIBRARY)
        if name.endswith("_backward"):
            differentiate(name, lambda ctx, inputs, output: None, functools.partial(_refuse, name))
        return op

    return register


def differentiate(name: str, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    torch.library.register_autograd(f"xma_rs::{name}", backward, setup_context=save, lib=_LIBRARY)


def _refuse(name: str, ctx: Context, *gradients: Tensor) -> NoReturn:
    raise RuntimeError(f"{name.removesuffix('_backward')}: gradients of gradients are not supported")


def like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty_like(tensor, dtype=dtype, memory_format=torch.contiguous_format)


def or_nothing(tensor: Tensor | None, beside: Tensor) -> Tensor:
    """An op cannot return None, so an output that was not asked for is an empty tensor."""
    return beside.new_empty(0) if tensor is None else tensor
