"""Stateless ops. Tensors are float32, float16 or bfloat16, with any strides; arithmetic is in float32."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _special_ops
from ._arguments import autocast, check_backend, check_count, dropout_seed, may_train, needs_gradients
from ._op import Op
from .accelerator import KernelBackend

__all__ = [
    "append_kv",
    "attention",
    "attention_and_lse",
    "attention_fp8",
    "continuous_count",
    "cross_entropy",
    "cross_entropy_and_gradient",
    "fused_linear_cross_entropy",
    "fused_residual_add_rmsnorm",
    "gated_rmsnorm",
    "layer_norm",
    "linear_log_probs",
    "p_norm",
    "pack_sequence",
    "paged_attention",
    "quantize_fp8",
    "rmsnorm",
    "rope",
    "rope_qk",
    "softmax",
    "swiglu",
    "swiglu_mlp",
    "swiglu_packed",
    "unpack_sequence",
]

_EPSILON = torch.finfo(torch.float32).eps

_append_kv = Op("append_kv")
_attention = Op("attention")
_attention_fp8 = Op("attention_fp8")
_continuous_count = Op("continuous_count")
_cross_entropy = Op("cross_entropy")
_cross_entropy_in_place = Op("cross_entropy_in_place")
_cross_entropy_one_pass = Op("cross_entropy_one_pass")
_fused_linear_cross_entropy = Op("fused_linear_cross_entropy")
_layer_norm = Op("layer_norm")
_linear_log_probs = Op("linear_log_probs")
_p_norm = Op("p_norm")
_packed_swiglu_mlp = Op("packed_swiglu_mlp")
_paged_attention = Op("paged_attention")
_quantize_fp8 = Op("quantize_fp8")
_softmax = Op("softmax")
_swiglu = Op("swiglu")
_swiglu_packed = Op("swiglu_packed")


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
    y: Tensor = _special_ops.rmsnorm(x, _EPSILON if eps is None else eps, weight, None, None, weight_offset)["y"]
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
    eps, also = _EPSILON if eps is None else eps, () if residual is None else ("sum",)
    out = _special_ops.rmsnorm(x, eps, weight, residual, multiplier, weight_offset, also=also)
    return out["y"], out["sum"]


def gated_rmsnorm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    activation: str = "silu",
    centered: bool = False,
) -> Tensor:
    """`(rmsnorm(x) * weight + bias) * activation(gate)`, where the activation is silu or sigmoid.

    Without `norm_before_gate`, `x * activation(gate)` is what is normalised, as in Mamba-2. Each run of `group_size`
    columns is normalised apart. `centered` subtracts its mean first, as layer norm does.
    """
    options = bias, gate, activation, norm_before_gate, group_size, centered
    y: Tensor = _special_ops.rmsnorm(x, _EPSILON if eps is None else eps, weight, None, None, None, *options)["y"]
    return y


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`(x - mean(x)) / sqrt(variance(x) + eps) * weight + bias` over the last axis."""
    y: Tensor = _layer_norm(x, eps, weight, bias)["y"]
    return y


def swiglu(
    gate: Tensor, up: Tensor, *, kernel_backend: KernelBackend | None = None, activation: str = "silu"
) -> Tensor:
    """`activation(gate) * up`. The activation is silu, gelu, gelu_tanh, relu, sigmoid, tanh or identity."""
    check_backend("swiglu", kernel_backend)
    y: Tensor = _swiglu(gate, up, activation)["y"]
    return y


def swiglu_packed(
    x: Tensor, *, kernel_backend: KernelBackend | None = None, layout: str = "interleaved", activation: str = "silu"
) -> Tensor:
    """`swiglu` where the last axis holds both inputs: "interleaved" (gate, up, gate, ...) or "halves" (gate | up)."""
    check_backend("swiglu_packed", kernel_backend)
    y: Tensor = _swiglu_packed(x, layout, activation)["y"]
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
    options = reduction, logits_multiplier, ignore_index, label_smoothing, z_loss, softcap
    loss: Tensor = _cross_entropy(x, labels, *options)["loss"]
    return loss


def cross_entropy_and_gradient(
    x: Tensor,
    labels: Tensor,
    reduction: str = "mean",
    logits_multiplier: float | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    gradient_scale: float = 1.0,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """`cross_entropy`, and `gradient_scale` times its gradient, from one read of the logits.

    Neither result is tracked by autograd: continue with `x.backward(gradient)`. With `reduction="none"` the gradient
    is that of the sum. It is rounded once, so float16's loss scale belongs in `gradient_scale`. With `in_place` it
    overwrites `x`.
    """
    options = reduction, logits_multiplier, ignore_index, label_smoothing, z_loss, softcap
    x = x.detach()
    out = (_cross_entropy_in_place if in_place else _cross_entropy_one_pass)(x, labels, *options, gradient_scale)
    return out["loss"], x if in_place else out["dx"]


def swiglu_mlp(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor | None,
    b2: Tensor | None,
    w3: Tensor,
    b3: Tensor | None,
    *,
    activation: str = "silu",
    allow_tf32: bool = False,
) -> Tensor:
    """`linear(activation(linear(x, w1, b1)) * linear(x, w2, b2), w3, b3)`.

    With `w2=None`, `w1` and `b1` are packed: their first half makes the gate, and their second the gated values.
    """
    if w2 is not None:
        out = _special_ops.swiglu_mlp(*autocast(x, w1, w2, w3), b1, b2, b3, activation, allow_tf32)
    elif b2 is None:
        out = _packed_swiglu_mlp(*autocast(x, w1, w3), b1, b3, activation, allow_tf32)
    else:
        raise ValueError("swiglu_mlp: `b2` has a value; expected None, since `w2` is None and `b1` is packed")
    y: Tensor = out["y"]
    return y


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
    bias: Tensor | None = None,
) -> Tensor:
    """`cross_entropy` of `x @ weight.T + bias`, with at most `scratch_budget` bytes of logits at a time.

    Rows whose labels are ignored are skipped. With a mean or a sum, the gradients that will be needed are made during
    forward.
    """
    check_backend("fused_linear_cross_entropy", kernel_backend)
    x, weight = autocast(x, weight)
    options = reduction, logits_multiplier, ignore_index, label_smoothing, z_loss, softcap, scratch_budget, allow_tf32
    frozen = not may_train(x), not may_train(weight)
    loss: Tensor = _fused_linear_cross_entropy(x, weight, labels, *options, *frozen, bias, not may_train(bias))["loss"]
    return loss


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    logits_multiplier: float | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    scratch_budget: int = 2**30,
    allow_tf32: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each label's log-probability, each row's entropy and its likeliest class, under `softmax(x @ weight.T + bias)`.

    The first two are float32 and differentiable, and the last is int32. Rows whose labels are ignored are skipped, and
    get 0, 0 and -1. At most `scratch_budget` bytes of logits exist at a time.
    """
    x, weight = autocast(x, weight)
    options = logits_multiplier, ignore_index, softcap, scratch_budget, allow_tf32
    outputs = _linear_log_probs(x, weight, labels, bias, *options)
    return outputs["log_probs"], outputs["entropy"], outputs["top"]


def softmax(
    x: Tensor, logits_multiplier: float | None = None, *, kernel_backend: KernelBackend | None = None
) -> Tensor:
    """The softmax of `x * logits_multiplier` over the last axis. -inf stays masked, and a masked row gives zeros."""
    check_backend("softmax", kernel_backend)
    y: Tensor = _softmax(x, logits_multiplier)["y"]
    return y


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    position_offsets: tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    key_ranges: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | int | None = None,
) -> Tensor:
    """`softmax(scale * q @ k.T) @ v` for each head of `[batch, length, heads, size]`, without holding the scores.

    `k` and `v` may have fewer heads than `q`, and another length. With offsets, tensors are `[tokens, heads, size]`.
    The last query lines up with the last key, unless `position_offsets` places the first of each. A query sees only
    keys fewer than `window` positions away, and gives zeros if it sees none. The slopes get no gradient.

    `sinks` has a logit for each head, which joins the softmax's denominator. `key_ranges` is `[batch, 2]`: the start
    and the end of each row's keys in a padded batch. `dropout` applies whenever it is above 0, so pass 0 to evaluate.
    Its `seed` is an integer or a scalar tensor of one, and by default is drawn from the device's generator.
    """
    options = cu_seqlens_q, cu_seqlens_k, causal, scale, window, softcap, alibi_slopes, position_offsets
    more = sinks, key_ranges, dropout, dropout_seed("attention", dropout, seed, q.device)
    y: Tensor = _attention(*autocast(q, k, v), *options, *more)["y"]
    return y


def attention_and_lse(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    position_offsets: tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    key_ranges: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | int | None = None,
) -> tuple[Tensor, Tensor]:
    """`attention`, and each query's log-sum-exp as float32 `[..., heads]`. Both are differentiable."""
    options = cu_seqlens_q, cu_seqlens_k, causal, scale, window, softcap, alibi_slopes, position_offsets
    more = sinks, key_ranges, dropout, dropout_seed("attention", dropout, seed, q.device)
    out = _attention(*autocast(q, k, v), *options, *more, also=("lse",))
    return out["y"], out["lse"]


def quantize_fp8(x: Tensor, *, transposed: bool = False) -> tuple[Tensor, Tensor]:
    """`[batch, length, heads, size]` as float8_e4m3fn, and float32 `[batch, heads, blocks]` scales for 128 tokens each.

    Transposed, as `attention_fp8` needs `v`, the values are `[batch, heads, size, blocks * 128]`, padded with zeros.
    The results carry no gradient.
    """
    out = _quantize_fp8(x.detach(), transposed)
    return out["values"], out["scales"]


def attention_fp8(
    q: Tensor | tuple[Tensor, Tensor],
    k: Tensor | tuple[Tensor, Tensor],
    v: Tensor | tuple[Tensor, Tensor],
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    output_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """The forward pass of `attention` on a Hopper GPU's FP8 tensor cores. Any other device raises RuntimeError.

    Each input is a tensor, which is quantised here, or the pair that `quantize_fp8` made of one, transposed for `v`.
    """
    if needs_gradients(*(t for one in (q, k, v) for t in ([one] if isinstance(one, Tensor) else one))):
        raise RuntimeError("attention_fp8: there is no backward pass; call it under torch.no_grad(), or use attention")
    q, k, v = (
        quantize_fp8(one, transposed=transposed) if isinstance(one, Tensor) else one
        for one, transposed in ((q, False), (k, False), (v, True))
    )
    y: Tensor = _attention_fp8(*q, *k, *v, causal, scale, window, dtype=output_dtype)["y"]
    return y


def _cache_scales(k_cache: Tensor, *scales: Tensor | None) -> list[Tensor | None]:
    """One number serves every head."""
    return [s.reshape(()).expand(k_cache.shape[2:3]) if s is not None and s.numel() == 1 else s for s in scales]


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Stores `[tokens, kv_heads, dim]` in caches of `[blocks, block_size, kv_heads, dim]`, which may have any strides.

    A slot is `block * block_size + place`, and a negative one is skipped. Caches may be float8_e4m3fn. What is stored
    is divided by the float32 scales, which have one element, or one for each head.
    """
    _append_kv(k, v, slots, k_cache, v_cache, *_cache_scales(k_cache, k_scale, v_scale))


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor:
    """Causal `attention` of `[tokens, heads, dim]` over the caches of `append_kv`, which hold the queries' own keys.

    Each sequence has a row of `block_table` and an entry of `kv_lengths`, and one query unless there are offsets.
    """
    tensors = q, k_cache, v_cache, block_table, kv_lengths, cu_seqlens_q, *_cache_scales(k_cache, k_scale, v_scale)
    of_heads = (None if t is None else t.detach() for t in (alibi_slopes, sinks))
    y: Tensor = _paged_attention(*tensors, scale, window, softcap, *of_heads)["y"]
    return y


def p_norm(
    x: Tensor,
    multiplier: float | None = None,
    p: float | str = 2,
    output_dtype: torch.dtype = torch.float32,
    eps: float | None = None,
    *,
    kernel_backend: KernelBackend | None = None,
) -> Tensor:
    """The `p`-norm of `x * multiplier` over the last axis, for any `p` above 0 or "inf". `eps` has no effect."""
    check_backend("p_norm", kernel_backend)
    if isinstance(p, str) and p != "inf":
        raise ValueError(f'p_norm: `p` has value "{p}"; expected a number above 0, or "inf"')
    power = torch.inf if isinstance(p, str) else p
    y: Tensor = _p_norm(x, power, multiplier, dtype=output_dtype)["y"]
    return y


def _broadcast(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A tensor that does not fit is left for the op to refuse by name."""
    fits = all(have == 1 or have == need for have, need in zip(tensor.shape[::-1], shape[::-1]))
    return tensor.expand(shape) if fits and tensor.ndim <= len(shape) else tensor


def rope(
    x: Tensor,
    positions: Tensor,
    theta: float = 10000.0,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    frequencies: Tensor | None = None,
) -> Tensor:
    """Rotary position embedding of `x`, `[..., heads, dim]`, at integer `positions` that broadcast to `[...]`.

    Pair `i` is elements `(i, i + rotary_dim / 2)`, or `(2i, 2i + 1)` if `interleaved`; the rest of a head is copied.
    Float32 `frequencies`, one for each pair, take the place of `theta`, and get no gradient.
    """
    if needs_gradients(frequencies):
        raise ValueError("rope: `frequencies` has requires_grad; expected a constant")
    positions = _broadcast(positions, x.shape[:-2])
    y: Tensor = _special_ops.rope(x, positions, theta, frequencies, rotary_dim, interleaved)["y"]
    return y


def rope_qk(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """`rope` of queries and keys, `[..., heads, dim]`, in one launch, by tables that broadcast to `[..., pairs]`.

    The tables have one entry for each pair that turns: of transformers' doubled ones, pass the first half. They may be
    scaled, as YaRN's are, and get no gradient.
    """
    if needs_gradients(cos, sin):
        raise ValueError("rope_qk: `cos` or `sin` has requires_grad; expected constants")
    cos, sin = (_broadcast(table, (*q.shape[:-2], *table.shape[-1:])) for table in (cos, sin))
    out = _special_ops.rope_qk(q, k, cos, sin, interleaved)
    return out["yq"], out["yk"]


def continuous_count(
    x: Tensor, bins: int, *, kernel_backend: KernelBackend | None = None, output_dtype: torch.dtype = torch.uint32
) -> Tensor:
    """How many of the int32 or int64 `x` equal each of `range(bins)`. Other values are not counted.

    `output_dtype` is uint32, int32 or int64. From 2³¹ elements on it must be int64.
    """
    check_backend("continuous_count", kernel_backend)
    check_count("continuous_count", "bins", bins)
    counts: Tensor = _continuous_count(x, bins, dtype=output_dtype)["counts"]
    return counts


def _move_each(op: Op, inputs: Sequence[Tensor], **arguments: Any) -> list[Tensor]:
    if isinstance(inputs, Tensor):
        raise ValueError(f"{op.name}: `inputs` is a tensor; expected a list of tensors")

    def move(x: Tensor) -> Tensor:
        y: Tensor = op(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x, **arguments)["y"]
        return torch.view_as_complex(y) if x.is_complex() else y

    return [move(x) for x in inputs]


def pack_sequence(
    inputs: Sequence[Tensor],
    cu_seqlens: Tensor,
    total_tokens: int,
    padding_side: str = "left",
    *,
    kernel_backend: KernelBackend | None = None,
) -> list[Tensor]:
    """Puts the tokens of each padded `[batch, length, ...]`, of any dtype, end to end in `[total_tokens, ...]`.

    `cu_seqlens` holds the `batch + 1` offsets of the sequences. Rows past the last are zero.
    """
    check_backend("pack_sequence", kernel_backend)
    check_count("pack_sequence", "total_tokens", total_tokens)
    pack = _special_ops.pack_sequence
    return _move_each(pack, inputs, cu_seqlens=cu_seqlens, padding_side=padding_side, tokens=total_tokens)


def unpack_sequence(
    inputs: Sequence[Tensor],
    cu_seqlens: Tensor,
    batch_size: int,
    sequence_length: int,
    padding_side: str = "left",
    *,
    kernel_backend: KernelBackend | None = None,
) -> list[Tensor]:
    """The reverse of `pack_sequence`: each `[tokens, ...]` as `[batch_size, sequence_length, ...]`, padded with 0."""
    check_backend("unpack_sequence", kernel_backend)
    check_count("unpack_sequence", "batch_size", batch_size)
    check_count("unpack_sequence", "sequence_length", sequence_length)
    unpack, padded = _special_ops.unpack_sequence, {"batch": batch_size, "length": sequence_length}
    return _move_each(unpack, inputs, cu_seqlens=cu_seqlens, padding_side=padding_side, **padded)
