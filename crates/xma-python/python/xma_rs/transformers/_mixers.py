"""The recurrent layers: a short convolution, a scan, and a gated norm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import layers
from ._batch import Batch
from ._projections import project
from ._replacement import CACHE_NAMES, Forward, Module, Replacement, by_name, cache_in


class _Tokens(NamedTuple):
    """What a mixer knows of its tokens, besides their values."""

    # `[batch, length, 1]`, true at padding.
    is_padding: Tensor | None
    cu_seqlens: Tensor | None
    cache: Any

    def masked(self, x: Tensor) -> Tensor:
        return x if self.is_padding is None else x.masked_fill(self.is_padding, 0)

    def convolved(self, module: Module, parts: Sequence[Tensor], widths: list[int]) -> Sequence[Tensor]:
        """The convolution of `parts` side by side, in pieces of `widths`. There is one part, or one for each piece."""
        weight, bias = module.conv1d.weight.squeeze(1), module.conv1d.bias
        options = {"activation": module.activation, "cu_seqlens": self.cu_seqlens}
        if self.cache is None and len(parts) > 1 and bias is None:
            return [layers.causal_conv1d(x, own, **options)[0] for x, own in zip(parts, weight.split(widths))]
        x = parts[0] if len(parts) == 1 else torch.cat(list(parts), -1)
        if self.cache is None:
            return layers.causal_conv1d(x, weight, bias, **options)[0].split_with_sizes(widths, -1)
        with_earlier = self.cache.update_conv_state(x.mT, module.layer_idx, conv_kernel_size=weight.shape[-1]).mT
        return torch.split(layers.causal_conv1d(with_earlier, weight, bias, **options)[0][:, -x.shape[1] :], widths, -1)


@dataclass(frozen=True)
class _Mixer(Replacement):
    # `Backbone` hands the padding to ours alone.
    is_essential = True

    def obstacle(self, module: Module) -> str | None:
        if getattr(getattr(module.conv1d, "_hf_hook", None), "offload", False):
            return "its weights are offloaded"
        return super().obstacle(module)

    def forward(self, module: Module, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        named = by_name(module, args, kwargs)
        x, cache, batch = named["hidden_states"], cache_in(named), named.pop("xma_batch", Batch())
        mask = named.get("attention_mask") if batch.mask is None else batch.mask[:, -x.shape[1] :]
        layer = None if cache is None else cache.layers[module.layer_idx]
        if getattr(layer, "record_past", False):
            # Speculative decoding needs the state after every token.
            name = next(name for name in module._xma_parameters if name in CACHE_NAMES)
            return original(module, x, attention_mask=mask, **{name: cache})

        state = layer.recurrent_states[0] if layer is not None and layer.has_previous_state[0] else None
        if state is not None and torch.is_grad_enabled():
            # The cache overwrites it before backward reads it.
            state = state.clone()
        tokens = _Tokens(None if mask is None else (mask == 0)[..., None], batch.cu_seqlens, cache)
        inputs = tokens.masked(x) if batch.cu_seqlens is None else x.flatten(0, 1)
        y, state = self._mix(module, inputs, tokens, state)
        if cache is not None:
            cache.update_recurrent_state(state, module.layer_idx)
        return y if batch.cu_seqlens is None else y.unflatten(0, x.shape[:2])

    def _mix(self, module: Module, x: Tensor, tokens: _Tokens, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The layer's outputs, and with a cache its final state."""
        raise NotImplementedError


class _Projected(NamedTuple):
    """What a delta rule's layer makes of its input."""

    # The queries, keys and values, in one tensor or in three.
    qkv: Sequence[Tensor]
    gate: Tensor
    decay: Tensor
    beta: Tensor
    a_log: Tensor
    dt_bias: Tensor
    # The size of a head's key, and the widths of all keys and of all values.
    sizes: tuple[int, int, int]
    largest_beta: float = 1.0


def _sizes(module: Module) -> tuple[int, int, int]:
    return module.head_k_dim, module.key_dim, module.value_dim


def qwen3_5(module: Module, x: Tensor) -> _Projected:
    qkv, gate, decay, beta = project(x, module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b)
    return _Projected([qkv], gate, decay, beta, module.A_log, module.dt_bias, _sizes(module))


def qwen3_next(module: Module, x: Tensor) -> _Projected:
    """Its projections' outputs are in groups, one for each key head."""
    groups, key = module.num_k_heads, module.head_k_dim
    value = module.value_dim // groups
    qkvz, ba = project(x, module.in_proj_qkvz, module.in_proj_ba)
    grouped = qkvz.unflatten(-1, (groups, -1)).split([key, key, value, value], -1)
    q, k, v, gate = (part.flatten(-2) for part in grouped)
    beta, decay = (part.flatten(-2) for part in ba.unflatten(-1, (groups, 2, -1)).unbind(-2))
    return _Projected([q, k, v], gate, decay, beta, module.A_log, module.dt_bias, _sizes(module))


def olmo_hybrid(module: Module, x: Tensor) -> _Projected:
    parts = module.q_proj, module.k_proj, module.v_proj, module.g_proj, module.a_proj, module.b_proj
    *qkv, gate, decay, beta = project(x, *parts)
    largest_beta = 2.0 if module.allow_neg_eigval else 1.0
    return _Projected(qkv, gate, decay, beta, module.A_log, module.dt_bias, _sizes(module), largest_beta)


def kimi_linear(module: Module, x: Tensor) -> _Projected:
    forget, heads = module.forget_gate, (module.num_heads, module.head_dim)
    parts = module.q_proj, module.k_proj, module.v_proj, module.g_a_proj, forget.f_a_proj, module.b_proj
    *qkv, gate, decay, beta = project(x, *parts)
    gate, decay = module.g_b_proj(gate), forget.f_b_proj(decay).unflatten(-1, heads)
    sizes = module.head_dim, module.qkv_dim, module.qkv_dim
    return _Projected(qkv, gate, decay, beta, forget.A_log.flatten(), forget.dt_bias.view(heads), sizes)


@dataclass(frozen=True)
class DeltaRule(_Mixer):
    does = "convolution and gated delta rule"

    project: Callable[[Module, Tensor], _Projected]
    # The names of the gated norm and of the last projection.
    norm: str
    output: str

    def _mix(self, module: Module, x: Tensor, tokens: _Tokens, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        given = self.project(module, x)
        key, keys, values = given.sizes
        q, k, v = tokens.convolved(module, given.qkv, [keys, keys, values])
        y, state = layers.gated_scan(
            torch.unflatten(q, -1, (-1, key)),
            torch.unflatten(k, -1, (-1, key)),
            torch.unflatten(v, -1, (given.beta.shape[-1], -1)),
            given.decay,
            given.beta,
            state,
            normalize_qk=True,
            cu_seqlens=tokens.cu_seqlens,
            output_state=tokens.cache is not None,
            a_log=given.a_log,
            dt_bias=given.dt_bias,
            beta_sigmoid=given.largest_beta,
        )
        normed = getattr(module, self.norm)(y, given.gate.view(y.shape))
        return getattr(module, self.output)(normed.flatten(-2)), state


@dataclass(frozen=True)
class Mamba2(_Mixer):
    does = "convolution and Mamba-2 scan"

    def _mix(self, module: Module, x: Tensor, tokens: _Tokens, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        inner, groups = module.intermediate_size, (module.n_groups, module.ssm_state_size)
        gate, mixed, dt = module.in_proj(x).split([inner, module.conv_dim, module.num_heads], -1)
        widths = [inner, groups[0] * groups[1], groups[0] * groups[1]]
        # The convolution spills the last tokens, and its bias, into the padding.
        values, b, c = map(tokens.masked, tokens.convolved(module, [mixed], widths))
        y, state = layers.mamba2(
            values.unflatten(-1, (module.num_heads, -1)),
            dt,
            -module.A_log.float().exp(),
            b.unflatten(-1, groups),
            c.unflatten(-1, groups),
            module.D,
            dt_bias=module.dt_bias,
            state=state,
            dt_softplus=True,
            dt_limit=module.time_step_limit,
            cu_seqlens=tokens.cu_seqlens,
            output_state=tokens.cache is not None,
        )
        return module.out_proj(module.norm(y.flatten(-2), gate)), state
