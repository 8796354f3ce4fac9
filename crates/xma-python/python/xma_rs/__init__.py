"""Fused kernels for training language models, with the interface of XMA."""

from . import functional, layers
from ._install import install
from ._native import VERSION
from ._queues import check
from .accelerator import KernelBackend

__all__ = ["KernelBackend", "check", "functional", "install", "layers"]
__version__ = VERSION
