"""A plain recurrent network with many small heads."""

import torch
from torch import Tensor, nn

from .._arguments import autocast, check_backend
from .._op import Op
from ..accelerator import KernelBackend
from ._mixer import Mixer, reset_state_weights

_rnn = Op("rnn")

__all__ = ["RNN", "rnn"]


def rnn(
    input: Tensor,
    weight: Tensor,
    input_state: Tensor | None = None,
    gradient_clipping: float | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | int | None = None,
    *,
    kernel_backend: KernelBackend | None = None,
    state_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs `[..., heads, size]` and the final state `[sequences, heads, size]` of

        output = state = tanh(state @ weight + input)

    `input` is `[..., heads, size]` and `weight` is `[heads, size, size]`. The rest is as in `m2rnn`.
    """
    check_backend("rnn", kernel_backend)
    (input,) = autocast(input)
    inputs = input, weight, input_state, cu_seqlens
    out = _rnn(*inputs, gradient_clipping, also=("final_state",), dtype=state_dtype or input.dtype)
    return out["y"], out["final_state"]


class RNN(Mixer):
    """An input projection, perhaps a convolution, `rnn`, and an output projection."""

    def __init__(
        self,
        input_size: int,
        state_head_dim: int,
        output_size: int,
        num_input_heads: int,
        num_weight_heads: int,
        add_bias: bool,
        gradient_clipping: float | None,
        kernel_size: int | None = None,
        conv_activation_function: str | None = None,
    ) -> None:
        sizes = {"state_head_dim": state_head_dim}
        super().__init__(sizes, num_input_heads=num_input_heads, num_weight_heads=num_weight_heads)
        self.gradient_clipping, self.state_size = gradient_clipping, self.num_heads * state_head_dim
        self.input_projection = nn.Linear(input_size, num_input_heads * state_head_dim, bias=add_bias)
        self.state_weight = nn.Parameter(torch.empty(num_weight_heads, state_head_dim, state_head_dim))
        self.output_projection = nn.Linear(self.state_size, output_size, bias=add_bias)
        self._plan_split([(num_input_heads, state_head_dim)], 1, kernel_size, conv_activation_function, add_bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_state_weights(self.state_weight)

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
        (x,), conv_state = self._arguments(input, conv_state, cu_seqlens, output_conv_state)
        options = input_state, self.gradient_clipping, cu_seqlens
        y, state = rnn(x, self.state_weight, *options, kernel_backend=kernel_backend)
        return self.output_projection(y.flatten(-2)), state, conv_state
