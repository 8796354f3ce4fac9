from typing import Any

from torch import Tensor

from .. import _native
from ._define import Context, Launch, define, differentiate, like


@define(
    "(Tensor x, Tensor positions, Tensor? frequencies, float theta, int? rotary_dim, bool interleaved, bool back)"
    " -> Tensor"
)
def rope(launch: Launch, x: Tensor, positions: Tensor, frequencies: Tensor | None, *options: Any) -> Tensor:
    y = like(x)
    launch(_native.rope, x, positions, frequencies, y, *options)
    return y


def _save(ctx: Context, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, positions, frequencies, *ctx.options, ctx.back = inputs
    ctx.save_for_backward(positions, frequencies)


def _backward(ctx: Context, dy: Tensor) -> tuple[Tensor | None, ...]:
    return rope(dy, *ctx.saved_tensors, *ctx.options, not ctx.back), *[None] * 6


differentiate("rope", _save, _backward)
