"""Causal attention without a softmax."""

from torch import Tensor, nn

from .._arguments import autocast, check_backend
from .._op import Op
from ..accelerator import KernelBackend
from ._mixer import Mixer

_linear_attention = Op("linear_attention")

__all__ = ["LinearAttention", "linear_attention"]


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    input_state: Tensor | None,
    attention_multiplier: float | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | int | None = None,
    output_state: bool = False,
    *,
    kernel_backend: KernelBackend | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the outputs `[..., heads, V]`, and with `output_state` the float32 `[sequences, heads, K, V]`, of

        state = state + outer(key, value)
        output = attention_multiplier * query @ state

    The multiplier is `K ** -0.5` by default. The rest is as in `m2rnn`.
    """
    check_backend("linear_attention", kernel_backend)
    also = ("final_state",) if output_state else ()
    out = _linear_attention(*autocast(query, key, value), input_state, cu_seqlens, attention_multiplier, also=also)
    return out["y"], out["final_state"]


class LinearAttention(Mixer):
    """A projection to query, key and value, in that order; perhaps a convolution; the op; and an output projection."""

    def __init__(
        self,
        input_size: int,
        key_head_dim: int,
        value_head_dim: int,
        output_size: int,
        num_query_heads: int,
        num_key_heads: int,
        num_value_heads: int,
        add_bias: bool,
        kernel_size: int | None = None,
        conv_activation_function: str | None = None,
    ) -> None:
        super().__init__(
            {"key_head_dim": key_head_dim, "value_head_dim": value_head_dim},
            num_query_heads=num_query_heads,
            num_key_heads=num_key_heads,
            num_value_heads=num_value_heads,
        )
        self.state_size = self.num_heads * key_head_dim * value_head_dim
        parts = [(num_query_heads, key_head_dim), (num_key_heads, key_head_dim), (num_value_heads, value_head_dim)]
        self.input_projection = nn.Linear(input_size, sum(heads * size for heads, size in parts), bias=add_bias)
        self.output_projection = nn.Linear(self.num_heads * value_head_dim, output_size, bias=add_bias)
        self._plan_split(parts, 3, kernel_size, conv_activation_function, add_bias)

    def forward(
        self,
        input: Tensor,
        input_state: Tensor | None = None,
        conv_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        output_conv_state: bool = False,
        output_state: bool = False,
        *,
        kernel_backend: KernelBackend | None = None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the output, and the final state and the convolution's if they are asked for."""
        (query, key, value), conv_state = self._arguments(input, conv_state, cu_seqlens, output_conv_state)
        options = input_state, None, cu_seqlens, max_seqlen, output_state
        y, state = linear_attention(query, key, value, *options, kernel_backend=kernel_backend)
        return self.output_projection(y.flatten(-2)), state, conv_state
