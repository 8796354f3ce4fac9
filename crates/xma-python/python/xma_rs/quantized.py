"""Linear layers over frozen weights of 4 or 8 bits. The gradient flows to the input, so adapters train over them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import _native
from ._arguments import autocast, check_count, check_rank
from ._op import Op

__all__ = ["QuantizedLinear", "QuantizedWeight", "dequantize", "quantize", "quantized_linear"]

_dequantize = Op("dequantize")
_quantized_linear = Op("quantized_linear")


class QuantizedWeight(NamedTuple):
    """A matrix of `[outputs, inputs]`, whose codes and scales are the bytes of `tiles`, alike on every device."""

    tiles: Tensor
    format: str
    group: int
    outputs: int
    inputs: int


def _zeros(outputs: int, inputs: int, mode: str, device: torch.device | str | None) -> QuantizedWeight:
    check_count("quantize", "outputs", outputs, 1)
    check_count("quantize", "inputs", inputs, 1)
    format, group, shape = _native.quantized_layout(mode, outputs, inputs)
    return QuantizedWeight(torch.zeros(shape, dtype=torch.uint8, device=device), format, group, outputs, inputs)


def quantize(weight: Tensor, mode: str) -> QuantizedWeight:
    """Rounds a matrix whose columns are a multiple of 32 to `int8`, `int4` or `fp8`.

    The host does the work, and the result is on the weight's device.
    """
    check_rank("quantize", "weight", weight, ["outputs", "inputs"])
    result = _zeros(weight.shape[0], weight.shape[1], mode, "cpu")
    _native.quantize(weight.detach().cpu().resolve_neg(), result.tiles, mode)
    return result._replace(tiles=result.tiles.to(weight.device))


def dequantize(weight: QuantizedWeight, dtype: torch.dtype = torch.float32) -> Tensor:
    """Its values, as `[outputs, inputs]`."""
    values: Tensor = _dequantize(*weight, dtype=dtype)["y"]
    return values


def quantized_linear(
    x: Tensor, weight: QuantizedWeight, bias: Tensor | None = None, *, quantize_x: bool = False
) -> Tensor:
    """`x @ dequantize(weight).T + bias`, without expanding the whole weight. Gradients go to `x` and `bias`.

    `quantize_x` lets the CPU round `x` to 8 bits, for faster products with integer weights.
    """
    y: Tensor = _quantized_linear(*autocast(x), *weight, bias=bias, quantize_x=quantize_x)["y"]
    return y


class QuantizedLinear(nn.Module):
    """`nn.Linear` with a frozen weight, which is the buffer `tiles`.

    A new one is all zeros, and is for `load_state_dict`. `from_linear` and `from_weight` round a float weight.
    """

    tiles: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        mode: str,
        bias: bool = True,
        *,
        quantize_x: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.mode, self.quantize_x = mode, quantize_x
        tiles, self.format, self.group, _, _ = _zeros(out_features, in_features, mode, device)
        self.register_buffer("tiles", tiles)
        self.bias = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None

    @classmethod
    def from_weight(
        cls, weight: Tensor, mode: str, bias: Tensor | None = None, *, quantize_x: bool = False
    ) -> "QuantizedLinear":
        """The bias is copied, and trains if the original did."""
        tiles, _, _, outputs, inputs = quantize(weight, mode)
        layer = cls(inputs, outputs, mode, bias=False, quantize_x=quantize_x, device="meta")
        layer.tiles = tiles
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer

    @classmethod
    def from_linear(cls, linear: nn.Linear, mode: str, *, quantize_x: bool = False) -> "QuantizedLinear":
        return cls.from_weight(linear.weight, mode, linear.bias, quantize_x=quantize_x)

    @property
    def quantized_weight(self) -> QuantizedWeight:
        return QuantizedWeight(self.tiles, self.format, self.group, self.out_features, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        return quantized_linear(x, self.quantized_weight, self.bias, quantize_x=self.quantize_x)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, mode={self.mode}, bias={self.bias is not None}"
