"""The short convolution of the recurrent layers."""

from torch import Tensor, nn

from .._arguments import autocast, check_backend, check_count
from .._op import Op
from ..accelerator import KernelBackend

_causal_conv1d = Op("causal_conv1d")

__all__ = ["DepthwiseCausalConvolution", "causal_conv1d"]

_ACTIVATIONS = {None: "identity", "swish": "silu"} | {
    name: name for name in ("identity", "silu", "gelu", "gelu_tanh", "relu", "sigmoid", "tanh")
}


def _activation(op: str, name: str | None) -> str:
    if name not in _ACTIVATIONS:
        raise ValueError(f"{op}: the activation has value {name!r}; expected one of {list(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    input_state: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    output_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Mixes each channel of `[..., channels]` with its earlier values, by a `weight` of `[channels, width]`.

    Tokens are as in `m2rnn`. The state, `[sequences, channels, width - 1]`, holds the inputs before a sequence, oldest
    first. The final one is returned if `output_state` asks for it.
    """
    (input,) = autocast(input)
    function, also = _activation("causal_conv1d", activation), ("final_state",) if output_state else ()
    out = _causal_conv1d(input, weight, bias, input_state, cu_seqlens, function, also=also, dtype=input.dtype)
    return out["y"], out["final_state"]


class DepthwiseCausalConvolution(nn.Conv1d):
    """`causal_conv1d` with the parameters of a depthwise `nn.Conv1d`."""

    def __init__(self, hidden_size: int, kernel_size: int, activation_function: str | None, add_bias: bool) -> None:
        check_count("DepthwiseCausalConvolution", "kernel_size", kernel_size, 1)
        _activation("DepthwiseCausalConvolution", activation_function)
        super().__init__(hidden_size, hidden_size, kernel_size, groups=hidden_size, bias=add_bias)
        self.kernel_size = kernel_size  # type: ignore[assignment]
        self.activation_string = activation_function

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        input_state: Tensor | None = None,
        attention_mask: Tensor | None = None,
        output_state: bool = False,
        *,
        kernel_backend: KernelBackend | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Where `attention_mask`, `[batch, length]`, is 0, inputs and outputs are too, and so are their gradients."""
        check_backend("DepthwiseCausalConvolution", kernel_backend)
        if attention_mask is not None and attention_mask.shape != x.shape[:-1]:
            raise ValueError(
                f"DepthwiseCausalConvolution: `attention_mask` has shape {list(attention_mask.shape)}; "
                f"expected {list(x.shape[:-1])}, an entry for each token of `x`"
            )
        tensors = _masked(x, attention_mask), self.weight.squeeze(1), self.bias, input_state
        y, state = causal_conv1d(
            *tensors, activation=self.activation_string, cu_seqlens=cu_seqlens, output_state=output_state
        )
        return _masked(y, attention_mask), state


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    """A product with the mask would let NaN and infinity through."""
    return x if mask is None else x.masked_fill(mask[..., None] == 0, 0)
