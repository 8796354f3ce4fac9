"""Each direction is the other's backward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, define, differentiate

# `leading` is the result's axes before those of a token.
_SCHEMA = "(Tensor x, Tensor cu_seqlens, SymInt[] leading, str padding_side) -> Tensor"
_OF_SIZE = {1: torch.uint8, 2: torch.float16, 4: torch.int32, 8: torch.int64}


def _bits(x: Tensor) -> Tensor:
    """The same memory under a dtype that the native call knows."""
    if x.dtype.itemsize not in _OF_SIZE:
        x = torch.view_as_real(x)
    return x.view(_OF_SIZE[x.dtype.itemsize])


def _direction(name: str, axes: int) -> Callable[..., Any]:
    kernel = getattr(_native, name)

    @define(_SCHEMA, name)
    def move(launch: Launch, x: Tensor, cu_seqlens: Tensor, leading: list[int], padding_side: str) -> Tensor:
        if x.ndim < axes:
            expected = "[batch, length, ...]" if axes == 2 else "[tokens, ...]"
            raise ValueError(f"{name}: `x` has shape {list(x.shape)}; expected {expected}")
        y = x.new_empty([*leading, *x.shape[axes:]])
        launch(kernel, _bits(x), cu_seqlens, _bits(y), padding_side)
        return y

    def save(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, cu_seqlens, _, ctx.padding_side = inputs
        ctx.leading = list(x.shape[:axes])
        ctx.save_for_backward(cu_seqlens)

    def backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
        reverse = unpack_sequence if axes == 2 else pack_sequence
        return reverse(dy.resolve_conj(), *ctx.saved_tensors, ctx.leading, ctx.padding_side), None, None, None

    differentiate(name, save, backward)
    return move


pack_sequence = _direction("pack_sequence", 2)
unpack_sequence = _direction("unpack_sequence", 1)
