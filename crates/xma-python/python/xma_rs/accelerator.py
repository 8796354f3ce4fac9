"""The `kernel_backend` argument, and the kind of device that PyTorch has."""

from enum import Enum

import torch

__all__ = ["Accelerator", "KernelBackend"]


class KernelBackend(Enum):
    """XMA's names for its sets of kernels.

    This package has one set for each device, and the tensors' device chooses it. `cuda`, `rocm`, `triton` and `torch`
    all mean that; the others are refused.
    """

    cuda = "cuda"
    jax = "jax"
    mps = "mps"
    nki = "nki"
    pallas = "pallas"
    rocm = "rocm"
    torch = "torch"
    triton = "triton"

    def verify_accelerator(self) -> bool:
        """Whether ops accept this value."""
        return self in _SERVED

    def get_compatible_accelerator(self) -> "Accelerator | None":
        """The kind of device that this machine has, if ops accept this value."""
        return Accelerator.get_accelerator() if self.verify_accelerator() else None


_SERVED = (KernelBackend.cuda, KernelBackend.rocm, KernelBackend.torch, KernelBackend.triton)


class Accelerator(Enum):
    """XMA's kinds of device. Only `cpu`, `cuda` and `rocm` are ever found."""

    cpu = "cpu"
    cuda = "cuda"
    mps = "mps"
    rocm = "rocm"
    tpu = "tpu"
    trainium = "trainium"

    @staticmethod
    def get_accelerator() -> "Accelerator":
        return Accelerator(("rocm" if torch.version.hip else "cuda") if torch.cuda.is_available() else "cpu")

    @staticmethod
    def get_kernel_backend() -> KernelBackend:
        found = Accelerator.get_accelerator()
        return KernelBackend.torch if found is Accelerator.cpu else KernelBackend(found.value)

    @staticmethod
    def get_current_device() -> int | str:
        return torch.cuda.current_device() if torch.cuda.is_available() else "cpu"

    @staticmethod
    def device_count() -> int:
        return torch.cuda.device_count() or 1

    @staticmethod
    def synchronize() -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
