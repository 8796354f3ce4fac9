"""A ROCm PyTorch's hipRTC is found where its wheels keep it."""

from pathlib import Path

import pytest
import torch

from xma_rs import _libraries


@pytest.mark.parametrize("library", ["torch/lib/libhiprtc.so", "_rocm_sdk_core/lib/libhiprtc.so.7"])
def test_hiprtc_is_taken_from_pytorch(library: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    path = tmp_path / library
    path.parent.mkdir(parents=True)
    path.touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "torch/__init__.py"))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert path.parent in _libraries.library_directories()
