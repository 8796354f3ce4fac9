"""The Mamba-2 calls of the mamba_ssm package, as `mamba_ssm.ops.triton` has them.

`chunk_size` and `state_dtype` only steer that package's own kernels. Ours carry the state in float32.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from .._arguments import check_count, check_rank
from ..layers.gated import mamba1_step, mamba2, mamba2_step
from ._conventions import alike, changes, check_pool, convolved

__all__ = [
    "layernorm_fn",
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "rmsnorm_fn",
    "selective_state_update",
]


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Returns the outputs, then if asked each row's final state, then if asked each packed sequence's."""
    op = "mamba_chunk_scan_combined"
    check_rank(op, "x", x, ["batch", "length", "heads", "headdim"])
    resets = None if seq_idx is None else changes(op, seq_idx, x)
    if not return_varlen_states:
        cu_seqlens = None
    elif cu_seqlens is None or seq_idx is None:
        raise ValueError(f"{op}: `return_varlen_states` needs `cu_seqlens` and `seq_idx`")
    elif initial_states is not None:
        # It is the first sequence's alone.
        initial_states = F.pad(initial_states, (0, 0, 0, 0, 0, 0, 0, len(cu_seqlens) - 2))
    values, b, c = alike(x, B, C)
    y, states = mamba2(
        *(values, dt, A, b, c, D, z, dt_bias, initial_states),
        dt_softplus=dt_softplus,
        dt_limit=dt_limit,
        cu_seqlens=cu_seqlens,
        resets=resets,
        output_state=return_final_states or return_varlen_states,
    )
    y = y.to(x.dtype)
    if states is None:
        return y
    if cu_seqlens is None:
        return y, states
    by_sequence = states.to(state_dtype or C.dtype)
    if not return_final_states:
        return y, by_sequence
    last_with_tokens = torch.searchsorted(cu_seqlens, cu_seqlens[-1:]) - 1
    return y, states[last_with_tokens], by_sequence


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A Mamba-2 layer after its input projection. Returns the outputs, and if asked the scan's final states."""
    op = "mamba_split_conv1d_scan_combined"
    check_rank(op, "zxbcdt", zxbcdt, ["batch", "length", "width"])
    check_count(op, "ngroups", ngroups, 1)
    if D.ndim == 2:
        headdim = D.shape[1]
    elif D.ndim != 1 or headdim is None:
        raise ValueError(f"{op}: `D` has shape {list(D.shape)}; expected [heads, headdim], or [heads] with `headdim`")
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError(f"{op}: `outproj_bias` has a value; expected None without `outproj_weight`")
    heads, width, channels = len(D), len(D) * headdim, len(conv1d_weight)
    if channels <= width or (channels - width) % (2 * ngroups):
        raise ValueError(f"{op}: `conv1d_weight` has {channels} channels; expected {width} + {2 * ngroups} * dstate")
    mlp_width = zxbcdt.shape[2] - width - channels - heads
    if mlp_width < 0 or mlp_width % 2:
        least = width + channels + heads
        raise ValueError(f"{op}: `zxbcdt` has width {zxbcdt.shape[2]}; expected {least}, or that and twice an MLP's")

    mlp, z, xbc, dt = zxbcdt.split([mlp_width, width, channels, heads], -1)
    xbc = convolved(op, xbc, conv1d_weight, conv1d_bias, seq_idx, activation)
    x, b, c = xbc.split([width, (channels - width) // 2, (channels - width) // 2], -1)
    x, b, c = x.unflatten(-1, (heads, -1)), b.unflatten(-1, (ngroups, -1)), c.unflatten(-1, (ngroups, -1))
    y, states = mamba2(
        *(x, dt, A, b, c, D, z.view(x.shape) if rmsnorm_weight is None else None, dt_bias, initial_states),
        dt_softplus=True,
        dt_limit=dt_limit,
        resets=None if seq_idx is None else changes(op, seq_idx, x),
        output_state=return_final_states,
    )
    y = y.flatten(2)
    if rmsnorm_weight is not None:
        y = rmsnorm_fn(y, rmsnorm_weight, None, z, rmsnorm_eps, width // ngroups, norm_before_gate)
    if mlp_width:
        y = torch.cat([functional.swiglu_packed(mlp, layout="halves"), y], -1)
    if outproj_weight is not None:
        y = F.linear(y, outproj_weight, outproj_bias)
    return y if states is None else (y, states)


def _repeats(tensor: Tensor | None, axes: int) -> bool:
    """Whether the last axes only repeat one element, as `expand` makes them."""
    return tensor is None or all(tensor.stride(axis) == 0 or tensor.shape[axis] == 1 for axis in range(-axes, 0))


@torch.no_grad()
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Takes one token, moves `state` on in place, and returns the outputs. The axis of the heads may be left out."""
    op = "selective_state_update"

    def with_heads(name: str, tensor: Tensor, axis: int, *shape: int) -> Tensor:
        """-1 stands for any size."""
        whole = tensor.unsqueeze(axis) if tensor.ndim == len(shape) - 1 else tensor
        if whole.ndim != len(shape) or any(size not in (-1, given) for size, given in zip(shape, whole.shape)):
            expected = ", ".join("any" if size == -1 else str(size) for size in shape)
            raise ValueError(f"{op}: `{name}` has shape {list(tensor.shape)}; expected [{expected}]")
        return whole

    states = with_heads("state", state, 1, -1, -1, -1, -1)
    _, heads, width, dstate = states.shape
    values = with_heads("x", x, 1, -1, heads, width)
    dt, A = with_heads("dt", dt, 1, *values.shape), with_heads("A", A, 0, heads, width, dstate)
    B, C = with_heads("B", B, 1, len(x), -1, dstate), with_heads("C", C, 1, len(x), -1, dstate)
    D = None if D is None else with_heads("D", D, 0, heads, width)
    z = None if z is None else with_heads("z", z, 1, *values.shape)[:, None]
    dt_bias = None if dt_bias is None else with_heads("dt_bias", dt_bias, 0, heads, width)
    slots = state_batch_indices
    check_pool(op, "state", states, x, slots)

    values, b, c = alike(values[:, None], B[:, None], C[:, None])
    if _repeats(dt, 1) and _repeats(A, 2) and _repeats(dt_bias, 1):
        skip = D[:, 0] if D is not None and _repeats(D, 1) else D
        y = mamba2_step(
            *(values, dt[:, None, :, 0], A[:, 0, 0], b, c, states, slots, skip, z),
            dt_bias=None if dt_bias is None else dt_bias[:, 0],
            dt_softplus=dt_softplus,
            dt_limit=(-math.inf, math.inf),
        )
    else:
        y = mamba1_step(values, dt[:, None], A, b, c, states, slots, D, z, dt_bias, dt_softplus=dt_softplus)
    return y.to(x.dtype).view(x.shape if state.ndim == 3 else y[:, 0].shape)


def layernorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """`norm(x) * silu(z)`, or without `norm_before_gate`, `norm(x * silu(z))`."""
    return functional.gated_rmsnorm(
        x, z, weight, eps, bias=bias, group_size=group_size, norm_before_gate=norm_before_gate, centered=not is_rms_norm
    )


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`layernorm_fn` that subtracts no mean."""
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm=True)
