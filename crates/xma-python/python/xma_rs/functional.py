"""Stateless ops. Tensors are float32, float16 or bfloat16, with any strides; arithmetic is in float32."""

import torch
from torch import Tensor

from ._arguments import autocast, check_backend, needs_gradients, without_kernel
from ._ops import cross_entropy as _cross_entropy
from ._ops import fused_linear_cross_entropy as _linear_loss
from ._ops import rmsnorm as _rmsnorm
from ._ops import swiglu as _swiglu
from .accelerator import KernelBackend

__all__ = [
    "continuous_count",
    "cross_entropy",
    "fused_linear_cross_entropy",
    "fused_residual_add_rmsnorm",
    "p_norm",
    "pack_sequence",
    "rmsnorm",
    "softmax",
    "swiglu",
    "swiglu_packed",
    "unpack_sequence",
]

_EPSILON = torch.finfo(torch.float32).eps

continuous_count = without_kernel("continuous_count")
p_norm = without_kernel("p_norm")
pack_sequence = without_kernel("pack_sequence")
softmax = without_kernel("softmax")
unpack_sequence = without_kernel("unpack_sequence")


def rmsnorm(
    x: Tensor,
    weight: Tensor | None,
    eps: float | None = None,
    memory_efficient: bool = False,
    *,
    kernel_backend: KernelBackend | None = None,
    weight_offset: float = 0.0,
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (weight + weight_offset)` over the last axis.

    `eps=None` is float32's epsilon. `memory_efficient` has no effect: backward needs only four bytes a row.
    """
    check_backend("rmsnorm", kernel_backend)
    y: Tensor = _rmsnorm.rmsnorm(x, weight, _EPSILON if eps is None else eps, 1.0, weight_offset)[0]
    return y


def fused_residual_add_rmsnorm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    eps: float | None,
    multiplier: float | None = None,
    memory_efficient: bool = False,
    *,
    kernel_backend: KernelBackend | None = None,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor | None]:
    """`rmsnorm` of `x * multiplier + residual`, and that sum, which is None without a residual.

    The result has the dtype of `x`, and the sum has the wider of the two, so a residual stream can stay in float32.
    """
    check_backend("fused_residual_add_rmsnorm", kernel_backend)
    options = _EPSILON if eps is None else eps, 1.0 if multiplier is None else multiplier, weight_offset
    if residual is None:
        return _rmsnorm.rmsnorm(x, weight, *options)[0], None
    y, total, _ = _rmsnorm.fused_residual_add_rmsnorm(x, residual, weight, *options)
    return y, total


def swiglu(
    gate: Tensor, up: Tensor, *, kernel_backend: KernelBackend | None = None, activation: str = "silu"
) -> Tensor:
    """`activation(gate) * up`. The activation is silu, gelu, gelu_tanh, relu, sigmoid, tanh or identity."""
    check_backend("swiglu", kernel_backend)
    y: Tensor = _swiglu.swiglu(gate, up, activation)
    return y


def swiglu_packed(
    x: Tensor, *, kernel_backend: KernelBackend | None = None, layout: str = "interleaved", activation: str = "silu"
) -> Tensor:
    """`swiglu` where the last axis holds both inputs: "interleaved" (gate, up, gate, ...) or "halves" (gate | up)."""
    check_backend("swiglu_packed", kernel_backend)
    y: Tensor = _swiglu.swiglu_packed(x, layout, activation)
    return y


def cross_entropy(
    x: Tensor,
    labels: Tensor,
    reduction: str = "mean",
    logits_multiplier: float | None = None,
    *,
    kernel_backend: KernelBackend | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """The float32 loss of logits `[..., classes]` against labels `[...]`. The reduction is mean, sum or none.

    The logits are multiplied, then bounded by `softcap * tanh(logit / softcap)`; -inf stays masked. `z_loss` weighs
    the squared log-sum-exp. A mean is over the labels that are not ignored, and is 0 when there are none.
    """
    check_backend("cross_entropy", kernel_backend)
    multiplier = 1.0 if logits_multiplier is None else logits_multiplier
    options = reduction, multiplier, ignore_index, label_smoothing, z_loss, softcap
    loss: Tensor = _cross_entropy.cross_entropy(x, labels, *options)[0]
    return loss


def fused_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    reduction: str = "mean",
    logits_multiplier: float | None = None,
    *,
    kernel_backend: KernelBackend | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    scratch_budget: int = 2**30,
    allow_tf32: bool = False,
) -> Tensor:
    """`cross_entropy` of `x @ weight.T`, with at most `scratch_budget` bytes of logits at a time.

    With a mean or a sum, the gradients are made during forward if any will be needed.
    """
    check_backend("fused_linear_cross_entropy", kernel_backend)
    if scratch_budget < 0:
        raise ValueError(f"fused_linear_cross_entropy: `scratch_budget` has value {scratch_budget}; expected bytes")
    x, weight = autocast(x, weight)
    saves_gradients = reduction != "none" and needs_gradients(x, weight)
    multiplier = 1.0 if logits_multiplier is None else logits_multiplier
    options = reduction, multiplier, ignore_index, label_smoothing, z_loss, softcap, scratch_budget, allow_tf32
    loss: Tensor = _linear_loss.fused_linear_cross_entropy(x, weight, labels, saves_gradients, *options)[0]
    return loss
