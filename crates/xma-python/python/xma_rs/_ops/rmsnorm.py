import torch
from torch import Tensor

from .. import _native
from ._define import Context, Launch, define, differentiate, like, or_nothing

_OPTIONS = "float eps, float multiplier, float weight_offset"


@define(f"(Tensor x, Tensor? weight, bool saves_rstd, {_OPTIONS}) -> (Tensor, Tensor)")
def rmsnorm(
    launch: Launch, x: Tensor, weight: Tensor | None, saves_rstd: bool, *options: float
) -> tuple[Tensor, Tensor]:
    y, rstd = like(x), x.new_empty(x.shape[:-1], dtype=torch.float32) if saves_rstd else None
    launch(_native.rmsnorm, x, None, weight, y, None, rstd, *options)
    return y, or_nothing(rstd, x)


@define(f"(Tensor x, Tensor residual, Tensor? weight, {_OPTIONS}) -> (Tensor, Tensor, Tensor)")
def fused_residual_add_rmsnorm(
    launch: Launch, x: Tensor, residual: Tensor, weight: Tensor | None, *options: float
) -> tuple[Tensor, Tensor, Tensor]:
    y, total = like(x), like(x, torch.promote_types(x.dtype, residual.dtype))
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    launch(_native.rmsnorm, x, residual, weight, y, total, rstd, *options)
    return y, total, rstd


@define(
    "(Tensor x, Tensor? weight, Tensor rstd, Tensor dy, Tensor? dsum, ScalarType? dresidual_dtype, bool needs_dweight, "
    f"{_OPTIONS}, bool x_is_sum) -> (Tensor, Tensor, Tensor)"
)
def rmsnorm_backward(
    launch: Launch,
    x: Tensor,
    weight: Tensor | None,
    rstd: Tensor,
    dy: Tensor,
    dsum: Tensor | None,
    dresidual_dtype: torch.dtype | None,
    needs_dweight: bool,
    *options: float,
) -> tuple[Tensor, Tensor, Tensor]:
    dx = like(dy)
    dresidual = None if dresidual_dtype is None else like(x, dresidual_dtype)
    dweight = like(weight) if needs_dweight and weight is not None else None
    launch(_native.rmsnorm_backward, x, weight, rstd, dy, dsum, dx, dresidual, dweight, *options)
    return dx, or_nothing(dresidual, x), or_nothing(dweight, x)


def _save(ctx: Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, *ctx.options = inputs
    ctx.save_for_backward(x, weight, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Context, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * 6
    needs_dweight = ctx.needs_input_grad[1]
    dx, _, dweight = rmsnorm_backward(*ctx.saved_tensors, dy, None, None, needs_dweight, *ctx.options, False)
    return dx, dweight if needs_dweight else None, None, None, None, None


def _save_fused(ctx: Context, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    """The sum is kept in place of x and the residual: the next block holds it anyway."""
    x, residual, weight, *ctx.options = inputs
    ctx.dtypes = x.dtype, residual.dtype
    ctx.save_for_backward(output[1], weight, output[2])
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _backward_fused(ctx: Context, dy: Tensor | None, dsum: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    total, weight, rstd = ctx.saved_tensors
    (x_dtype, residual_dtype), (_, needs_dresidual, needs_dweight) = ctx.dtypes, ctx.needs_input_grad[:3]
    differs = needs_dresidual and (ctx.options[1] != 1 or x_dtype != residual_dtype)
    dy = torch.zeros_like(total, dtype=x_dtype) if dy is None else dy
    dx, dresidual, dweight = rmsnorm_backward(
        total, weight, rstd, dy, dsum, residual_dtype if differs else None, needs_dweight, *ctx.options, True
    )
    return dx, dresidual if differs else dx, dweight if needs_dweight else None, None, None, None


differentiate("rmsnorm", _save, _backward)
differentiate("fused_residual_add_rmsnorm", _save_fused, _backward_fused)
