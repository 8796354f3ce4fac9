from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Launch, define, like


@define(
    "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor block_table, Tensor kv_lengths, Tensor? cu_seqlens_q, "
    "Tensor? k_scale, Tensor? v_scale, Tensor? alibi_slopes, float? scale, int? window, float? softcap) -> Tensor"
)
def paged_attention(launch: Launch, q: Tensor, *rest: Any) -> Tensor:
    *tensors, scale, window, softcap = rest
    y = like(q)
    launch(_native.paged_attention, q, *tensors, y, scale, window, softcap)
    return y


@define(
    "(Tensor k, Tensor v, Tensor slots, Tensor? k_scale, Tensor? v_scale, Tensor(a!) k_cache, Tensor(b!) v_cache) -> ()"
)
def append_kv(launch: Launch, *tensors: Any) -> None:
    launch(_native.append_kv, *tensors)
    torch.autograd.graph.increment_version(tensors[-2:])
