"""What the peers' calls have in common, in our terms. Nothing here waits for the device."""

from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from .._arguments import autocast
from ..layers import causal_conv1d


def lacking(name: str) -> Callable[..., NoReturn]:
    """For a name that programs import whether or not they call it."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"xma_rs does not have {name}")

    return refuse


def alike(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Our scans take their queries, keys and values in one dtype, so a mixture is widened."""
    tensors = autocast(*tensors)
    is_mixed = any(t.dtype != tensors[0].dtype for t in tensors)
    return tuple(t.float() if is_mixed and t.dtype in (torch.float16, torch.bfloat16) else t for t in tensors)


def check_pool(op: str, name: str, states: Tensor, tokens: Tensor, slots: Tensor | None) -> None:
    """Without indices, the pool `name` is the batch."""
    if slots is None and len(states) != len(tokens):
        raise ValueError(f"{op}: `{name}` has {len(states)} entries; expected the batch's {len(tokens)}, or indices")


def changes(op: str, seq_idx: Tensor, tokens: Tensor) -> Tensor:
    """Where `seq_idx` differs from the token's before. Before each row it counts as 0."""
    if seq_idx.shape != tokens.shape[:2] or seq_idx.is_floating_point():
        given = f"shape {list(seq_idx.shape)} and {seq_idx.dtype}"
        raise ValueError(f"{op}: `seq_idx` has {given}; expected integers of shape {list(tokens.shape[:2])}")
    return seq_idx.diff(prepend=seq_idx.new_zeros(len(seq_idx), 1)) != 0


def convolved(
    op: str, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, activation: str | None
) -> Tensor:
    """The convolution of `[batch, length, channels]`, within each run of `seq_idx`. A negative one gets zeros."""
    if seq_idx is None:
        return causal_conv1d(x, weight, bias, activation=activation)[0]
    starts = changes(op, seq_idx, x)
    starts[:, :1] = True
    # The host cannot know how many runs there are, so it allows one for each token. Those not needed are empty.
    numbers = torch.arange(1, starts.numel() + 2, device=x.device)
    offsets = torch.searchsorted(starts.flatten().cumsum(0), numbers)
    y = causal_conv1d(x.flatten(0, 1), weight, bias, activation=activation, cu_seqlens=offsets)[0]
    return y.masked_fill_(seq_idx.reshape(-1, 1) < 0, 0).view(x.shape)
