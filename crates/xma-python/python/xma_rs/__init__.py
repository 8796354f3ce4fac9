"""Fused kernels for training language models, with the interface of XMA."""

import importlib
from types import ModuleType

from . import functional, layers, optimizers, quantized
from ._install import install
from ._native import VERSION, check
from ._seed import set_seed
from .accelerator import Accelerator, KernelBackend

__all__ = [
    "Accelerator",
    "KernelBackend",
    "check",
    "functional",
    "install",
    "layers",
    "optimizers",
    "quantized",
    "set_seed",
]
__version__ = VERSION


def __getattr__(name: str) -> ModuleType:
    """`xma_rs.transformers` is imported on first use, since it needs that package."""
    if name != "transformers":
        raise AttributeError(f"module 'xma_rs' has no attribute {name!r}")
    return importlib.import_module(".transformers", __name__)
