"""The race's causal attention: over dense or packed keys, and over a paged cache."""

from importlib import import_module as lib
from typing import Any

import cases
import torch
import torch.nn.functional as F
from cases import Race, Tokens, case, rand
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

BLOCK_SIZE = 16


def ours() -> Any:
    return lib("xma_rs.functional")


def sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Tensor:
    query, key, value = (t.transpose(1, 2) for t in (q, k, v))
    is_grouped = q.shape[2] != k.shape[2]
    return F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=is_grouped).transpose(1, 2)


@case("attention/B4_S4096_N32_kv8_D128_causal", 4, 4096, 32, 8, 128)
@case("attention/B8_S2048_N32_kv32_D64_causal", 8, 2048, 32, 32, 64)
@case("attention/B4_S4096_N16_kv2_D256_causal", 4, 4096, 16, 2, 256)
@case("attention/B2_S4096_N32_kv32_D192x128_causal", 2, 4096, 32, 32, 192, 128)
@case("attention/B1_S32768_N16_kv4_D128_causal", 1, 32768, 16, 4, 128)
@case("attention/f32_B4_S2048_N16_kv16_D64_causal", 4, 2048, 16, 16, 64, dtype=torch.float32)
def attention(
    batch: int, length: int, heads: int, kv_heads: int, dim: int, value: int = 0, packed: bool = False, window: int = 0
) -> Race:
    value, tokens = value or dim, Tokens(batch, length, packed)
    q, k, v = (rand(*tokens.axes, *row) for row in ((heads, dim), (kv_heads, dim), (kv_heads, value)))
    offsets, longest = tokens.keywords.get("cu_seqlens"), tokens.keywords.get("max_seqlen", length)
    options = {"causal": True, "window": window or None, "cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    contestants = {"ours": lambda: ours().attention(q, k, v, **options)}

    def flash() -> Any:
        """`scaled_dot_product_attention` does not pass offsets or a window on to its FlashAttention."""
        sides = {"window_size_left": window - 1, "window_size_right": 0} if window else {}
        forward = torch.ops.aten._flash_attention_forward
        return forward(q, k, v, offsets, offsets, longest, longest, 0.0, True, False, **sides)[0]

    if packed or window:
        return Race([q, k, v], contestants | {"flash2": flash})
    backends = {"flash2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    if q.dtype == torch.float32:
        backends = {"efficient": SDPBackend.EFFICIENT_ATTENTION}
    contestants |= {who: sdpa_kernel(backend)(lambda: sdpa(q, k, v)) for who, backend in backends.items()}
    flops = batch * heads * length**2 * (dim + value)
    return Race([q, k, v], contestants, flops=(flops, 3.5 * flops))


def paged(batch: int, queries: int, length: int, heads: int, kv_heads: int, dim: int) -> Race:
    """Ours reads shuffled blocks. The peers get the same keys as dense tensors."""
    q = rand(batch, queries, heads, dim).detach()
    k, v = (rand(batch, length, kv_heads, dim).detach() for _ in "kv")
    table = torch.randperm(batch * length // BLOCK_SIZE, device=cases.DEVICE)
    caches = [t.view(-1, BLOCK_SIZE, kv_heads, dim)[table.argsort()] for t in (k, v)]
    arguments = [q.flatten(0, 1), *caches, table.view(batch, -1), torch.full((batch,), length, device=cases.DEVICE)]
    offsets = torch.arange(batch + 1, device=cases.DEVICE) * queries if queries > 1 else None

    def dense() -> Tensor:
        return sdpa(q, k, v, causal=queries > 1).flatten(0, 1)

    contestants = {
        "ours": lambda: ours().paged_attention(*arguments, cu_seqlens_q=offsets),
        "eager": dense,
        "cudnn": sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(dense),
    }
    flops = 2 * batch * heads * queries * length * dim
    return Race([], contestants, (k.nbytes + v.nbytes, 0), (flops, 0), passes=("fwd",))


@case("paged_prompt/S8192_N32_kv8_D128", 8192, 32, 8, 128)
def paged_prompt(length: int, heads: int, kv_heads: int, dim: int) -> Race:
    return paged(1, length, length, heads, kv_heads, dim)


@case("paged_step/B1_S2048_N32_kv8_D128", 1, 2048, 32, 8, 128)
@case("paged_step/B32_S4096_N32_kv8_D128", 32, 4096, 32, 8, 128)
def paged_step(batch: int, length: int, heads: int, kv_heads: int, dim: int) -> Race:
    return paged(batch, 1, length, heads, kv_heads, dim)
