"""Norms, MLPs, and the residual block around them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .. import _special_ops, functional
from .._modules import is_plain_linear, is_untouched
from ._replacement import Forward, Module, Replacement, cache_in, replacement_of

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}
_CPU_MULTIPLIES_BF16 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def activation_name(function: object) -> str | None:
    """Our name for one of transformers' activation modules."""
    return _ACTIVATIONS.get(type(function).__name__)


@dataclass(frozen=True)
class Norm(Replacement):
    does = "rmsnorm"

    eps: str = "variance_epsilon"
    # Is added to the weight.
    offset: float = 0.0

    def forward(self, module: Module, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        (x,) = *args, *kwargs.values()
        return functional.rmsnorm(x, module.weight, getattr(module, self.eps), weight_offset=self.offset)


@dataclass(frozen=True)
class GatedNorm(Replacement):
    does = "gated rmsnorm"

    norm_before_gate: bool

    def forward(self, module: Module, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        return self._normalised(module, *args, **kwargs)

    def _normalised(self, module: Module, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
        return functional.gated_rmsnorm(
            hidden_states,
            gate,
            module.weight,
            module.variance_epsilon,
            group_size=getattr(module, "group_size", None),
            norm_before_gate=self.norm_before_gate,
            activation=getattr(module, "activation", "silu"),
        )


@dataclass(frozen=True)
class Mlp(Replacement):
    """The fields name the module's parts. Without `up`, the second half of `gate`'s outputs is gated."""

    does = "gated MLP"

    gate: str = "gate_proj"
    up: str | None = "up_proj"
    down: str = "down_proj"
    activation: str = "act_fn"

    def obstacle(self, module: Module) -> str | None:
        function = getattr(module, self.activation)
        return super().obstacle(module) if activation_name(function) else f"no kernel has {type(function).__name__}"

    def forward(self, module: Module, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        (x,), function = (*args, *kwargs.values()), getattr(module, self.activation)
        name = activation_name(function)
        if name is None or not is_untouched(function):
            return original(module, x)
        gate, down = getattr(module, self.gate), getattr(module, self.down)
        up = None if self.up is None else getattr(module, self.up)
        # Adapters may be added at any time, so this is decided at each call.
        is_plain = is_plain_linear(gate) and is_plain_linear(down) and (up is None or is_plain_linear(up))
        if is_plain and not _has_faster_products(x):
            w2, b2 = (None, None) if up is None else (up.weight, up.bias)
            weights = gate.weight, gate.bias, w2, b2, down.weight, down.bias
            return functional.swiglu_mlp(x, *weights, activation=name, allow_tf32=allows_tf32(x))
        if up is None:
            return down(functional.swiglu_packed(gate(x), layout="halves", activation=name))
        return down(functional.swiglu(gate(x), up(x), activation=name))


def _has_faster_products(x: Tensor) -> bool:
    """PyTorch multiplies bf16 by a CPU's own instructions for it, where our CPU kernels widen it."""
    if not (x.is_cpu and _CPU_MULTIPLIES_BF16):
        return False
    return (torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype) == torch.bfloat16


def allows_tf32(x: Tensor) -> bool:
    """Whether the `nn.Linear` that is replaced would use it."""
    return x.is_cuda and x.dtype == torch.float32 and _tf32_is_on()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _tf32_is_on() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@dataclass(frozen=True)
class Layer(Replacement):
    """A mixer and a feed-forward part, each with a norm before it and a residual around it."""

    does = "residual add within the norm"

    # The layer has one of these.
    mixers: tuple[str, ...] = ("self_attn", "linear_attn")
    # The outputs of those that it has are summed.
    feed_forwards: tuple[str, ...] = ("mlp",)
    # What scales each part's output, if anything does.
    multiplier: str | None = None

    def forward(self, module: Module, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
        norm = module.post_attention_layernorm
        how = replacement_of(norm)
        if len(args) != 1 or cache_in(kwargs) is not None or not isinstance(how, Norm) or not is_untouched(norm):
            return original(module, *args, **kwargs)
        multiplier = 1.0 if self.multiplier is None else getattr(module, self.multiplier)
        (residual,), (mixer,) = args, _parts(module, self.mixers)
        x, residual = _normalised_and_passed(module.input_layernorm, residual)
        mixed = _first(mixer(hidden_states=x, **kwargs))
        total: Any
        x, total = functional.fused_residual_add_rmsnorm(
            mixed, residual, norm.weight, getattr(norm, how.eps), multiplier, weight_offset=how.offset
        )
        for part in _parts(module, self.feed_forwards):
            total = torch.add(total, _first(part(x)), alpha=multiplier)
        return total


def _normalised_and_passed(norm: Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """`norm(x)`, and `x` for the residual, whose gradient the norm's kernel then adds to its own."""
    how = replacement_of(norm)
    if torch.compiler.is_compiling() or not (x.requires_grad and isinstance(how, Norm) and is_untouched(norm)):
        return norm(x), x
    out = _special_ops.rmsnorm(x, getattr(norm, how.eps), norm.weight, weight_offset=how.offset, also=("sum",))
    return out["y"], out["sum"]


def _parts(module: Module, names: tuple[str, ...]) -> list[nn.Module]:
    return [getattr(module, name) for name in names if getattr(module, name, None) is not None]


def _first(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, tuple) else outputs
