"""M2RNN: a recurrence whose state is a `[key, value]` matrix for each head."""

import torch
from torch import Tensor, nn

from .._arguments import autocast, check_backend, needs_gradients
from .._ops import m2rnn as _m2rnn
from ..accelerator import KernelBackend
from .depthwise_causal_convolution import DepthwiseCausalConvolution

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
    state_dtype = key.dtype if state_dtype is None else state_dtype
    y, state, _ = _m2rnn.m2rnn(*inputs, cu_seqlens, gradient_clipping, state_dtype, needs_gradients(*inputs))
    return y, state


class M2RNN(nn.Module):
    """A projection to query, key, value and forget gate, in that order; `m2rnn`; and an output projection."""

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
        """`forget_sigmoid` keeps the gate between 0 and 1, without which the state can grow without bound."""
        super().__init__()
        counts = num_query_heads, num_key_heads, num_value_heads, num_forget_input_heads, num_weight_heads
        self.num_heads = max(counts)
        if any(count < 1 or self.num_heads % count for count in counts):
            raise ValueError(f"M2RNN: the numbers of heads are {counts}; expected each to divide the largest")
        self.key_head_dim, self.value_head_dim = key_head_dim, value_head_dim
        self.gradient_clipping, self.kernel_size, self.forget_sigmoid = gradient_clipping, kernel_size, forget_sigmoid
        self._widths = num_query_heads * key_head_dim, num_key_heads * key_head_dim, num_value_heads * value_head_dim
        self.state_size = self.num_heads * value_head_dim

        self.input_projection = nn.Linear(input_size, sum(self._widths) + num_forget_input_heads, bias=add_bias)
        self.state_weight = nn.Parameter(torch.empty(num_weight_heads, value_head_dim, value_head_dim))
        self.output_projection = nn.Linear(self.state_size, output_size, bias=False)
        if kernel_size is not None:
            self.conv1d = DepthwiseCausalConvolution(sum(self._widths), kernel_size, conv_activation_function, add_bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The state weight's norm is about 1, so that gradients neither explode nor vanish at once."""
        nn.init.normal_(self.state_weight, std=0.5 * self.value_head_dim**-0.5)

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
        projected = self.input_projection(input)
        mixed, forget = projected.split([sum(self._widths), projected.shape[-1] - sum(self._widths)], -1)
        if self.kernel_size is not None:
            mixed, conv_state = self.conv1d(mixed, conv_state, output_state=output_conv_state)
        elif conv_state is not None:
            raise ValueError("M2RNN: `conv_state` was given; expected None, since the layer has no `kernel_size`")
        sizes = self.key_head_dim, self.key_head_dim, self.value_head_dim
        query, key, value = (part.unflatten(-1, (-1, size)) for part, size in zip(mixed.split(self._widths, -1), sizes))
        forget = forget.sigmoid() if self.forget_sigmoid else forget
        options = input_state, self.gradient_clipping, cu_seqlens, max_seqlen
        y, state = m2rnn(query, key, value, self.state_weight, forget, *options, kernel_backend=kernel_backend)
        return self.output_projection(y.flatten(-2)), state, conv_state
