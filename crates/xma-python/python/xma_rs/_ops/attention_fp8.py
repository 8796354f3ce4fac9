from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Launch, check_rank, define

_HEADS = ["batch", "length", "heads", "size"]


@define("(Tensor x, bool transposed) -> (Tensor, Tensor)")
def quantize_fp8(launch: Launch, x: Tensor, transposed: bool) -> tuple[Tensor, Tensor]:
    check_rank("quantize_fp8", "x", x, _HEADS)
    batch, length, heads, size = x.shape
    blocks = (length + _native.FP8_BLOCK - 1) // _native.FP8_BLOCK
    shape = (batch, heads, size, blocks * _native.FP8_BLOCK) if transposed else x.shape
    values = x.new_empty(shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((batch, heads, blocks), dtype=torch.float32)
    launch(_native.quantize_fp8, x, values, scales, transposed)
    return values, scales


@define(
    "(Tensor q, Tensor q_scales, Tensor k, Tensor k_scales, Tensor v, Tensor v_scales, "
    "bool causal, float? scale, SymInt? window, ScalarType dtype) -> Tensor"
)
def attention_fp8(launch: Launch, *arguments: Any) -> Tensor:
    *tensors, causal, scale, window, dtype = arguments
    q, v = tensors[0], tensors[4]
    check_rank("attention_fp8", "q", q, _HEADS)
    check_rank("attention_fp8", "v", v, ["batch", "heads", "size", "padded length"])
    y: Tensor = q.new_empty((*q.shape[:-1], v.shape[2]), dtype=dtype)
    launch(_native.attention_fp8, *tensors, y, causal, scale, window)
    return y
