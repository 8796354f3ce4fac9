"""What the public functions do to their arguments before an op sees them."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from .accelerator import KernelBackend

_SERVED = (None, KernelBackend.cuda, KernelBackend.rocm, KernelBackend.torch, KernelBackend.triton)


def check_backend(op: str, kernel_backend: KernelBackend | None) -> None:
    if kernel_backend not in _SERVED:
        expected = "None, or KernelBackend.cuda, .rocm, .triton or .torch"
        raise ValueError(f"{op}: `kernel_backend` has value {kernel_backend!r}; expected {expected}")


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The operands of a matrix product in autocast's dtype, if autocast is on."""
    device = tensors[0].device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in tensors)


def needs_gradients(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def no_kernel(op: str) -> NotImplementedError:
    return NotImplementedError(f"{op}: this release of xma_rs has no kernel for this op")


def without_kernel(op: str) -> Callable[..., NoReturn]:
    """Stands for a name of XMA's that has no kernel here, so that importing it works and calling it says why not."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise no_kernel(op)

    refuse.__name__ = refuse.__qualname__ = op
    return refuse
