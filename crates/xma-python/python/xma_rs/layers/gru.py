"""A gated recurrent unit with many small heads."""

import torch
from torch import Tensor, nn

from .._arguments import autocast, check_backend
from .._op import Op
from ..accelerator import KernelBackend
from ._mixer import Mixer, reset_state_weights

_gru = Op("gru")

__all__ = ["GRU", "gru"]


def gru(
    input: Tensor,
    weight: Tensor,
    forget_input: Tensor,
    forget_weight: Tensor,
    reset_input: Tensor,
    reset_weight: Tensor,
    input_state: Tensor | None = None,
    gradient_clipping: float | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | int | None = None,
    *,
    kernel_backend: KernelBackend | None = None,
    state_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs `[..., heads, size]` and the final state `[sequences, heads, size]` of

        forget = sigmoid(state @ forget_weight + forget_input)
        reset = sigmoid(state @ reset_weight + reset_input)
        output = state = forget * state + (1 - forget) * tanh((reset * state) @ weight + input)

    Inputs are `[..., heads, size]` and weights are `[heads, size, size]`. The rest is as in `m2rnn`.
    """
    check_backend("gru", kernel_backend)
    input, forget_input, reset_input = autocast(input, forget_input, reset_input)
    inputs = input, weight, forget_input, forget_weight, reset_input, reset_weight, input_state, cu_seqlens
    out = _gru(*inputs, gradient_clipping, also=("final_state",), dtype=state_dtype or input.dtype)
    return out["y"], out["final_state"]


class GRU(Mixer):
    """A projection to input, forget and reset, in that order; `gru`; and an output projection.

    The convolution, if there is one, is on the input alone.
    """

    def __init__(
        self,
        input_size: int,
        state_head_dim: int,
        output_size: int,
        num_input_heads: int,
        num_forget_input_heads: int,
        num_reset_input_heads: int,
        num_weight_heads: int,
        num_forget_weight_heads: int,
        num_reset_weight_heads: int,
        add_bias: bool,
        gradient_clipping: float | None,
        kernel_size: int | None = None,
        conv_activation_function: str | None = None,
    ) -> None:
        super().__init__(
            {"state_head_dim": state_head_dim},
            num_input_heads=num_input_heads,
            num_forget_input_heads=num_forget_input_heads,
            num_reset_input_heads=num_reset_input_heads,
            num_weight_heads=num_weight_heads,
            num_forget_weight_heads=num_forget_weight_heads,
            num_reset_weight_heads=num_reset_weight_heads,
        )
        self.gradient_clipping, self.state_size = gradient_clipping, self.num_heads * state_head_dim
        input_heads = num_input_heads, num_forget_input_heads, num_reset_input_heads
        self.input_projection = nn.Linear(input_size, sum(input_heads) * state_head_dim, bias=add_bias)
        self.state_weight, self.forget_weight, self.reset_weight = (
            nn.Parameter(torch.empty(heads, state_head_dim, state_head_dim))
            for heads in (num_weight_heads, num_forget_weight_heads, num_reset_weight_heads)
        )
        self.output_projection = nn.Linear(self.state_size, output_size, bias=add_bias)
        parts = [(heads, state_head_dim) for heads in input_heads]
        self._plan_split(parts, 1, kernel_size, conv_activation_function, add_bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_state_weights(self.state_weight, self.forget_weight, self.reset_weight)

    def forward(
        self,
        input: Tensor,
        input_state: Tensor | None = None,
        conv_state: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        output_conv_state: bool = False,
        *,
        kernel_backend: KernelBackend | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns the output, the final state, and the convolution's state."""
        (x, forget, reset), conv_state = self._arguments(input, conv_state, cu_seqlens, output_conv_state)
        inputs = x, self.state_weight, forget, self.forget_weight, reset, self.reset_weight, input_state
        y, state = gru(*inputs, self.gradient_clipping, cu_seqlens, kernel_backend=kernel_backend)
        return self.output_projection(y.flatten(-2)), state, conv_state
