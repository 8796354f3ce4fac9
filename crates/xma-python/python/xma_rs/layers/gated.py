"""The gated recurrences: the gated delta rule, KDA, GLA and Mamba-2."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.functional import softplus

from .. import functional
from .._arguments import autocast, check_rank
from .._op import Op

_gated_scan = Op("gated_scan")
_gated_step = Op("gated_step")

__all__ = ["gated_scan", "gated_step", "mamba2", "mamba2_step"]


def _gated_fields(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
) -> dict[str, Any]:
    if dt_bias is not None and a_log is None:
        raise ValueError(f"{op}: `dt_bias` has a value; expected None without `a_log`")
    q, k, v = autocast(q, k, v)
    gates = {"decay": log_decay, "beta": beta, "decay_rate": a_log, "decay_bias": dt_bias}
    is_per_channel = log_decay is not None and log_decay.ndim == v.ndim
    options = {"per_channel": is_per_channel, "softplus": a_log is not None, "log_rate": a_log is not None}
    return {"q": q, "k": k, "v": v, **gates, **options}


def gated_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
    output_state: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_sigmoid: float | None = None,
    value_major: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns the outputs `[..., heads, V]`, and with `output_state` the float32 `[sequences, heads, K, V]`, of

        state = exp(log_decay) * state
        state = state + outer(k, beta * (v - k @ state))    # or without beta, outer(k, v)
        y = scale * q @ state

    `q` and `k` are `[..., key heads, K]`, and `beta` is `[..., heads]`. `log_decay` is `[..., heads]`, or for KDA and
    GLA `[..., heads, K]`. The scale is `K ** -0.5` by default.

    With `a_log`, `[heads]`, the decay's logarithm is `-exp(a_log) * softplus(log_decay + dt_bias)`. With
    `beta_sigmoid`, the strength is `beta_sigmoid * sigmoid(beta)`. With `value_major`, states are `[..., V, K]`.
    """
    fields = _gated_fields("gated_scan", q, k, v, log_decay, beta, a_log, dt_bias)
    # Only a GPU's 16-bit kernels cut the delta rule into segments.
    has_segments = not q.is_cpu and fields["q"].element_size() == 2
    out = _gated_scan(
        **fields,
        state=state,
        cu_seqlens=cu_seqlens,
        scale=scale,
        normalize_qk=normalize_qk,
        beta_sigmoid=beta_sigmoid,
        value_major=value_major,
        also=("final_state",) if output_state else (),
        without=() if has_segments else ("summaries",),
    )
    return out["y"], out["final_state"]


def gated_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    states: Tensor,
    slots: Tensor | None = None,
    *,
    is_new: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    beta_sigmoid: float | None = None,
    value_major: bool = False,
) -> Tensor:
    """`gated_scan` for decoding: updates `states[slots]` in place, and returns the outputs. It has no gradient.

    The tokens are `[batch, length, ...]`. `slots` and `is_new` are integers, `[batch]`. A negative slot is padding, and
    gets zeros. Where `is_new` is not 0, the state starts at zero. Without `slots`, the pool is the batch.
    """
    y: Tensor = _gated_step(
        **_gated_fields("gated_step", q, k, v, log_decay, beta, a_log, dt_bias),
        states=states,
        slots=slots,
        is_new=is_new,
        scale=scale,
        normalize_qk=normalize_qk,
        beta_sigmoid=beta_sigmoid,
        value_major=value_major,
    )["y"]
    return y


def _mamba_fields(op: str, x: Tensor, b: Tensor, c: Tensor, d: Tensor | None) -> dict[str, Any]:
    if d is not None and d.ndim != 2:
        check_rank(op, "d", d, ["heads"])
        d = d[:, None]
    q, k, v = autocast(c, b, x)
    return {"q": q, "k": k, "v": v, "skip": d, "scale": 1.0, "value_major": True, "delta_rule": False}


def _mamba2_gates(
    dt: Tensor, a: Tensor, dt_bias: Tensor | None, dt_softplus: bool, dt_limit: tuple[float, float]
) -> dict[str, Any]:
    options = {"softplus": dt_softplus, "min_step": dt_limit[0], "max_step": dt_limit[1], "step_scales_v": True}
    return {"decay": dt, "decay_rate": a, "decay_bias": dt_bias, **options}


def _time_steps(op: str, dt: Tensor, dt_bias: Tensor | None, dt_softplus: bool) -> Tensor:
    """For what the op cannot make itself: a decay that is not the time step times a head's rate."""
    if dt_bias is not None:
        _check_shape(op, "dt_bias", dt_bias, dt.shape[-dt_bias.ndim :])
    steps = dt.float() if dt_bias is None else dt.float() + dt_bias
    return softplus(steps) if dt_softplus else steps


def _check_shape(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{op}: `{name}` has shape {list(tensor.shape)}; expected {list(shape)}")


def mamba2(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    state: Tensor | None = None,
    *,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    cu_seqlens: Tensor | None = None,
    resets: Tensor | None = None,
    output_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Returns the outputs `[..., heads, P]`, and with `output_state` the float32 `[sequences, heads, P, N]`, of

        dt = clamp(softplus(dt + dt_bias), *dt_limit)
        state = exp(dt * a) * state + outer(dt * x, b)
        y = (state @ c + d * x) * silu(z)

    `dt` is `[..., heads]`, and `b` and `c` are `[..., groups, N]`. `a` and `dt_bias` are `[heads]`, and `d` is
    `[heads]` or `[heads, P]`. The state is emptied before each token for which `resets`, `[...]`, is true.
    """
    if resets is None:
        gates = _mamba2_gates(dt, a, dt_bias, dt_softplus, dt_limit)
    else:
        _check_shape("mamba2", "dt", dt, x.shape[:-1])
        _check_shape("mamba2", "resets", resets, dt.shape[:-1])
        _check_shape("mamba2", "a", a, dt.shape[-1:])
        steps = _time_steps("mamba2", dt, dt_bias, dt_softplus).clamp(*dt_limit)
        gates = {"decay": (steps * a).masked_fill(resets[..., None].bool(), -math.inf), "beta": steps}
    out = _gated_scan(
        **_mamba_fields("mamba2", x, b, c, d),
        **gates,
        state=state,
        cu_seqlens=cu_seqlens,
        also=("final_state",) if output_state else (),
    )
    return _gated_by(z, out["y"]), out["final_state"]


def mamba2_step(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    states: Tensor,
    slots: Tensor | None = None,
    d: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *,
    is_new: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    """`mamba2` for decoding, with the pool of `gated_step`."""
    out = _gated_step(
        **_mamba_fields("mamba2_step", x, b, c, d),
        **_mamba2_gates(dt, a, dt_bias, dt_softplus, dt_limit),
        states=states,
        slots=slots,
        is_new=is_new,
    )
    return _gated_by(z, out["y"])


def mamba1_step(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    states: Tensor,
    slots: Tensor | None,
    d: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    *,
    dt_softplus: bool,
) -> Tensor:
    """`mamba2_step` where `dt`, `dt_bias` and `d` have an entry for each channel, and `a` one for each of the state's.

    Each channel runs as a head of its own, with one value.
    """
    if states.shape[1] > 1 and states.stride(1) != states.shape[2] * states.stride(2):
        raise ValueError(f"mamba1_step: `states` has strides {states.stride()}; expected its heads end to end")
    steps = _time_steps("mamba1_step", dt, dt_bias, dt_softplus)
    out = _gated_step(
        **_mamba_fields("mamba1_step", x.flatten(2)[..., None], b, c, None if d is None else d.flatten()),
        decay=(steps[..., None] * a).flatten(2, 3),
        beta=steps.flatten(2),
        per_channel=True,
        states=states.flatten(1, 2)[:, :, None],
        slots=slots,
    )
    return _gated_by(z, out["y"].view(x.shape))


def _gated_by(z: Tensor | None, y: Tensor) -> Tensor:
    return y if z is None else functional.swiglu(z, y).to(y.dtype)
