"""What the public functions do to their arguments before an op sees them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .accelerator import KernelBackend


def check_backend(op: str, kernel_backend: KernelBackend | None) -> None:
    if kernel_backend is not None and not (
        isinstance(kernel_backend, KernelBackend) and kernel_backend.verify_accelerator()
    ):
        expected = "None, or KernelBackend.cuda, .rocm, .triton or .torch"
        raise ValueError(f"{op}: `kernel_backend` has value {kernel_backend!r}; expected {expected}")


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The operands of a matrix product in autocast's dtype, if autocast is on. All but the first may be None."""
    # A device's name takes longer to get than all the rest.
    device = "cuda" if tensors[0].is_cuda else "cpu" if tensors[0].is_cpu else None
    if device is None or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(
        t if t is None or not t.is_floating_point() or t.dtype == torch.float64 else t.to(dtype) for t in tensors
    )


def dropout_seed(op: str, rate: float, seed: Tensor | int | None, device: torch.device) -> Tensor | None:
    """The seed as a tensor. PyTorch draws a missing one, so its checkpoints and its graphs treat it as any draw."""
    if not rate:
        return None
    if seed is None:
        return torch.randint(2**63 - 1, (), device=device)
    if isinstance(seed, Tensor):
        return seed
    check_count(op, "seed", seed, -(2**63))
    if seed >= 2**64:
        raise ValueError(f"{op}: `seed` has value {seed}; expected at most 64 bits")
    return torch.full((), seed - 2**64 if seed >= 2**63 else seed, dtype=torch.int64, device=device)


def needs_gradients(*tensors: object) -> bool:
    if torch.is_grad_enabled():
        # A generator would take twice as long.
        for tensor in tensors:
            if tensor is not None and isinstance(tensor, Tensor) and tensor.requires_grad:
                return True
    return False


def may_train(*tensors: object) -> bool:
    """Whether a backward pass may follow. Under `vmap` a tensor does not show that it needs a gradient."""
    return torch.is_grad_enabled() and (needs_gradients(*tensors) or torch._C._are_functorch_transforms_active())


def check_rank(op: str, name: str, tensor: Tensor, axes: Sequence[str]) -> None:
    if tensor.ndim != len(axes):
        raise ValueError(f"{op}: `{name}` has shape {list(tensor.shape)}; expected [{', '.join(axes)}]")


def check_count(op: str, name: str, value: int, least: int = 0) -> None:
    if value is None or isinstance(value, (float, str)):
        raise TypeError(f"{op}: `{name}` has value {value!r}; expected an integer")
    if value < least:
        raise ValueError(f"{op}: `{name}` has value {value}; expected at least {least}")
