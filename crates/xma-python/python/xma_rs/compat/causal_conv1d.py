"""The calls of the causal-conv1d package. Its tokens are `[batch, channels, length]`."""

import torch
from torch import Tensor

from .._arguments import check_rank
from ..layers import causal_conv1d, causal_conv1d_step
from ._conventions import check_pool, convolved

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the outputs, whose channels are dense, and if asked the final `[batch, channels, width - 1]`."""
    op = "causal_conv1d_fn"
    check_rank(op, "x", x, ["batch", "channels", "length"])
    if initial_states is None and not return_final_states:
        return convolved(op, x.mT, weight, bias, seq_idx, activation).mT
    if seq_idx is not None:
        raise ValueError(f"{op}: `seq_idx` has a value; expected None with `initial_states` or `return_final_states`")
    y, final = causal_conv1d(
        x.mT, weight, bias, initial_states, activation=activation, output_state=return_final_states
    )
    if final is None:
        return y.mT
    if final_states_out is None:
        return y.mT, final
    if final_states_out.shape != final.shape:
        raise ValueError(
            f"{op}: `final_states_out` has shape {list(final_states_out.shape)}; expected {list(final.shape)}"
        )
    return y.mT, final_states_out.copy_(final)


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Moves `conv_state` on in place, and returns the outputs. One token may be `[batch, channels]`."""
    op = "causal_conv1d_update"
    if cache_seqlens is not None:
        raise NotImplementedError(f"{op}: `cache_seqlens` is not supported")
    if x.ndim != 2:
        check_rank(op, "x", x, ["batch", "channels", "length"])
    check_pool(op, "conv_state", conv_state, x, conv_state_indices)
    tokens = x[:, None] if x.ndim == 2 else x.mT
    y = causal_conv1d_step(tokens, weight, bias, conv_state, conv_state_indices, activation=activation)
    return y[:, 0] if x.ndim == 2 else y.mT
