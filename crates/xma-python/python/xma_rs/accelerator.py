"""The `kernel_backend` argument."""

from enum import Enum

__all__ = ["KernelBackend"]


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
