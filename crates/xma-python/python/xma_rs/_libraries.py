"""Finds the GPU libraries that come with PyTorch. The native module asks for them when it opens its first stream."""

import importlib.util
import sys
from pathlib import Path

import torch


def _package_roots(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(root) for root in (spec and spec.submodule_search_locations) or ()]


def library_directories() -> list[Path]:
    """Where pip and conda put the NVRTC and cuBLASLt, or the hipRTC, that PyTorch depends on."""
    if torch.version.hip:
        folders = [root / "lib" for root in _package_roots("_rocm_sdk_core")]
        patterns = ["libhiprtc.so*"]
    else:
        major = (torch.version.cuda or "").partition(".")[0]
        packages = (f"cu{major}", "cuda_nvrtc", "cublas")
        folders = [root / package / "lib" for root in _package_roots("nvidia") for package in packages]
        patterns = ["*nvrtc*", "*cublasLt*"]
    folders += [Path(torch.__file__).parent / "lib", Path(sys.prefix) / "lib"]
    return [folder for folder in folders if any(any(folder.glob(pattern)) for pattern in patterns)]
