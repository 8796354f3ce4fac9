"""Fused kernels for training language models, with the interface of XMA."""

from . import functional, layers, optimizers
from ._install import install
from ._native import VERSION
from ._queues import check
from ._seed import set_seed
from .accelerator import Accelerator, KernelBackend

__all__ = ["Accelerator", "KernelBackend", "check", "functional", "install", "layers", "optimizers", "set_seed"]
__version__ = VERSION
