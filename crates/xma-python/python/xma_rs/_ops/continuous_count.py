import torch
from torch import Tensor

from .. import _native
from ._define import Launch, define


@define("(Tensor x, SymInt bins, ScalarType dtype) -> Tensor")
def continuous_count(launch: Launch, x: Tensor, bins: int, dtype: torch.dtype) -> Tensor:
    counts = x.new_empty(bins, dtype=dtype)
    launch(_native.continuous_count, x, counts)
    return counts
