"""Attention, as one of transformers' implementations, and the layer around it."""

import sys
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask
from transformers.utils import logging

from .. import functional
from ._batch import NAME, Batch
from ._projections import project
from ._replacement import Forward, Module, Replacement, cache_in

_logger = logging.get_logger("transformers.xma_rs")


def register() -> None:
    AttentionInterface.register(NAME, attend)
    # Without this, transformers would drop the padding.
    AttentionMaskInterface.register(NAME, _mask)


def _mask(**arguments: Any) -> Tensor | None:
    """For a mask that `Backbone` has not described: None if it is causal and no more, and otherwise the dense one."""
    q_end = arguments.get("q_offset", 0) + arguments["q_length"]
    is_aligned = not isinstance(q_end, Tensor) and q_end == arguments.get("kv_offset", 0) + arguments["kv_length"]
    padding = arguments.get("attention_mask")
    may_skip = arguments.get("allow_is_causal_skip") and is_aligned
    if may_skip and (padding is None or (not torch.compiler.is_compiling() and padding.all())):
        return None
    dense: Tensor = sdpa_mask(**arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
    return dense


def attend(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    xma_batch: Batch | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes heads before tokens, and returns tokens before heads."""
    q, k, v = _swapped(query, key, value)
    options = {"dropout": dropout, "scale": scaling, "window": sliding_window, "softcap": softcap, "sinks": s_aux}
    return _attend(module, q, k, v, attention_mask, xma_batch, options), None


def _swapped(*tensors: Tensor) -> list[Tensor]:
    """Heads for tokens, or the reverse."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _attend(
    module: Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dense_mask: Tensor | None,
    batch: Batch | None,
    options: dict[str, Any],
) -> Any:
    """Tokens come before heads. `options` are those of `functional.attention`."""
    if dense_mask is not None and dense_mask.numel():
        return _under_dense_mask(module, _swapped(q, k, v), dense_mask, options)
    if dense_mask is not None and batch is None:
        raise RuntimeError(f"xma_rs.transformers: {type(module).__name__} was not given the model's keyword arguments")
    cu_seqlens, mask, key_ranges = batch or Batch()
    options = options | {"causal": getattr(module, "is_causal", True)}
    if cu_seqlens is not None:
        packed = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        y = functional.attention(*packed, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, **options)
        return y.unflatten(0, q.shape[:2])
    if mask is not None and key_ranges is not None and mask.shape[1] != k.shape[1]:
        # A sliding cache has dropped the first keys.
        key_ranges = key_ranges - (mask.shape[1] - k.shape[1])
    return functional.attention(q, k, v, key_ranges=key_ranges, **options)


def _under_dense_mask(module: Module, qkv: list[Tensor], mask: Tensor, options: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling():
        _logger.warning_once("xma_rs: attention under a dense mask, or with a static cache, is left to PyTorch.")
    common, dtype = {"dropout": options["dropout"], "scaling": options["scale"]}, qkv[0].dtype
    if options["softcap"] is None and options["sinks"] is None:
        return sdpa_attention_forward(module, *qkv, mask, **common)[0]
    if mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, *qkv, mask, softcap=options["softcap"], **common)[0]


@dataclass(frozen=True)
class PlainAttention(Replacement):
    """A layer that has no rope, and so needs only `attend`."""

    does = "attention"


@dataclass(frozen=True)
class Attention(Replacement):
    does = "rope and attention"

    # What each of `q_norm` and `k_norm` takes at once, if there are any.
    norms: Literal["head", "token"] | None = None
    # Whether each head of `q_proj` is followed by a gate for its output.
    is_gated: bool = False
    # Whether cos and sin have each pair's entry twice.
    doubles_tables: bool = True
    # Where `sliding_window` is.
    window_in: Literal["module", "config"] | None = None
    has_sinks: bool = False

    def forward(self, module: Module, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if args or module.config._attn_implementation != NAME:
            return original(module, *args, **kwargs)
        x, size = kwargs["hidden_states"], module.head_dim
        q, k, v = project(x, module.q_proj, module.k_proj, module.v_proj)
        if self.norms == "token":
            q, k = module.q_norm(q), module.k_norm(k)
        q = torch.unflatten(q, -1, (-1, 2 * size if self.is_gated else size))
        k, v = torch.unflatten(k, -1, (-1, size)), torch.unflatten(v, -1, (-1, size))
        if self.is_gated:
            q, gate = q.chunk(2, -1)
        if self.norms == "head":
            q, k = module.q_norm(q), module.k_norm(k)
        if kwargs.get("position_embeddings") is not None:
            cos, sin = kwargs["position_embeddings"]
            pairs = cos.shape[-1] // 2 if self.doubles_tables else cos.shape[-1]
            q, k = functional.rope_qk(q, k, cos[..., :pairs], sin[..., :pairs])

        if (cache := cache_in(kwargs)) is not None:
            k, v = _swapped(*cache.update(*_swapped(k, v), module.layer_idx))
        holder = module.config if self.window_in == "config" else module
        options = {
            "dropout": module.attention_dropout if module.training else 0.0,
            "scale": module.scaling,
            "window": holder.sliding_window if self.window_in else None,
            "softcap": None,
            "sinks": module.sinks if self.has_sinks else None,
        }
        y = _attend(module, q, k, v, kwargs.get("attention_mask"), kwargs.get("xma_batch"), options)
        if self.is_gated:
            y = functional.swiglu(gate, y, activation="sigmoid")
        return module.o_proj(y.flatten(-2)), None
