"""M2RNN: a recurrence whose state is a `[key, value]` matrix for each head."""

import torch
from torch import Tensor, nn

from .._arguments import autocast, check_backend
from .._op import Op
from ..accelerator import KernelBackend
from ._mixer import Mixer, reset_state_weights

_m2rnn = Op("m2rnn")

__all__ = ["M2RNN", "m2rnn"]


def m2rnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor,
    forget_input: Tensor,
    input_state: Tensor | None = None,
    gradient_clipping: float | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | int | None = None,
    *,
    kernel_backend: KernelBackend | None = None,
    state_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the outputs `[..., heads, V]` and the final state `[sequences, heads, K, V]` of

        state = forget * state + (1 - forget) * tanh(state @ weight + outer(key, value))
        output = query @ state

    `query` and `key` are `[..., heads, K]`, `value` is `[..., heads, V]`, `forget_input` is `[..., heads]` and
    `weight` is `[heads, V, V]`. Each has its own number of heads, which divides the largest. Tokens are
    `[batch, length]`, or `[tokens]` with the offsets `cu_seqlens`; `max_seqlen` is not needed. No sigmoid is applied
    to `forget_input`. `gradient_clipping` clamps the state's gradient at every step.

    The state is carried in float32, and returned in `state_dtype`, or else in the dtype of `key`.
    """
    check_backend("m2rnn", kernel_backend)
    query, key, value = autocast(query, key, value)
    inputs = query, key, value, weight, forget_input, input_state
    out = _m2rnn(*inputs, cu_seqlens, gradient_clipping, also=("final_state",), dtype=state_dtype or key.dtype)
    return out["y"], out["final_state"]


@torch.no_grad()
def _fill_last_rows(parameter: Tensor, count: int, value: float) -> None:
    """By a mask, since a slice of a sharded `DTensor` is a copy."""
    rows = parameter.shape[0]
    is_last = torch.arange(rows, device=parameter.device).view(rows, *[1] * (parameter.ndim - 1)) >= rows - count
    if hasattr(parameter, "device_mesh"):
        is_last = torch.distributed.tensor.DTensor.from_local(is_last, parameter.device_mesh)
    parameter.copy_(parameter.masked_fill(is_last, value))


class M2RNN(Mixer):
    """A projection to query, key, value and forget gate, in that order; `m2rnn`; and an output projection.

    The convolution, if there is one, is on all but the gate. The output projection never has a bias.
    """

    def __init__(
        self,
        input_size: int,
        key_head_dim: int,
        value_head_dim: int,
        output_size: int,
        num_query_heads: int,
        num_key_heads: int,
        num_value_heads: int,
        num_forget_input_heads: int,
        num_weight_heads: int,
        add_bias: bool,
        gradient_clipping: float | None,
        kernel_size: int | None = None,
        conv_activation_function: str | None = None,
        *,
        forget_sigmoid: bool = False,
    ) -> None:
        """`forget_sigmoid` keeps the gate between 0 and 1, which nothing else does once training moves it."""
        super().__init__(
            {"key_head_dim": key_head_dim, "value_head_dim": value_head_dim},
            num_query_heads=num_query_heads,
            num_key_heads=num_key_heads,
            num_value_heads=num_value_heads,
            num_forget_input_heads=num_forget_input_heads,
            num_weight_heads=num_weight_heads,
        )
        self.gradient_clipping, self.forget_sigmoid = gradient_clipping, forget_sigmoid
        self.state_size = self.num_heads * value_head_dim
        parts = [(num_query_heads, key_head_dim), (num_key_heads, key_head_dim), (num_value_heads, value_head_dim)]
        parts.append((num_forget_input_heads, 1))
        self.input_projection = nn.Linear(input_size, sum(heads * size for heads, size in parts), bias=add_bias)
        self.state_weight = nn.Parameter(torch.empty(num_weight_heads, value_head_dim, value_head_dim))
        self.output_projection = nn.Linear(self.state_size, output_size, bias=False)
        self._plan_split(parts, 3, kernel_size, conv_activation_function, add_bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Call it after the projections' own `reset_parameters`, as `Module.apply` does: it sets part of one."""
        reset_state_weights(self.state_weight)
        if not self.forget_sigmoid:
            # A gate beyond ±1 multiplies the state at every token, so it starts as a constant: 0.5, or 0 with no bias.
            gates = self._widths[-1]
            _fill_last_rows(self.input_projection.weight, gates, 0.0)
            if self.input_projection.bias is not None:
                _fill_last_rows(self.input_projection.bias, gates, 0.5)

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
        (query, key, value, forget), conv_state = self._arguments(input, conv_state, cu_seqlens, output_conv_state)
        forget = (forget.sigmoid() if self.forget_sigmoid else forget).squeeze(-1)
        options = input_state, self.gradient_clipping, cu_seqlens, max_seqlen
        y, state = m2rnn(query, key, value, self.state_weight, forget, *options, kernel_backend=kernel_backend)
        return self.output_projection(y.flatten(-2)), state, conv_state
