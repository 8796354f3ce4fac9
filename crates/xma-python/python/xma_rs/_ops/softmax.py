from torch import Tensor

from .. import _native
from ._define import Context, Launch, define, differentiate, like


@define("(Tensor x, float multiplier) -> Tensor")
def softmax(launch: Launch, x: Tensor, multiplier: float) -> Tensor:
    y = like(x)
    launch(_native.softmax, x, y, multiplier)
    return y


@define("(Tensor y, Tensor dy, float multiplier) -> Tensor")
def softmax_backward(launch: Launch, y: Tensor, dy: Tensor, multiplier: float) -> Tensor:
    dx = like(y)
    launch(_native.softmax_backward, y, dy, dx, multiplier)
    return dx


def _save(ctx: Context, inputs: tuple[Tensor, float], output: Tensor) -> None:
    ctx.multiplier = inputs[1]
    ctx.save_for_backward(output)


def _backward(ctx: Context, dy: Tensor) -> tuple[Tensor, None]:
    return softmax_backward(*ctx.saved_tensors, dy, ctx.multiplier), None


differentiate("softmax", _save, _backward)
