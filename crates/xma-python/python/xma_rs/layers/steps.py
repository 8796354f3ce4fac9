"""The steps of the convolution, the RNN, the GRU and M2RNN, for decoding. They have no gradients."""

from torch import Tensor

from .._arguments import autocast
from .._op import Op
from .depthwise_causal_convolution import _activation

_causal_conv1d_step = Op("causal_conv1d_step")
_gru_step = Op("gru_step")
_m2rnn_step = Op("m2rnn_step")
_rnn_step = Op("rnn_step")

__all__ = ["causal_conv1d_step", "gru_step", "m2rnn_step", "rnn_step"]


def causal_conv1d_step(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    slots: Tensor | None = None,
    *,
    is_new: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`causal_conv1d` with the pool of `rnn_step`.

    `states` is `[pool, channels, history]`, with any strides. It keeps the latest inputs, oldest first, and at least
    `width - 1` of them.
    """
    function = _activation("causal_conv1d_step", activation)
    inputs = *autocast(input), weight, bias
    y: Tensor = _causal_conv1d_step(*inputs, activation=function, states=states, slots=slots, is_new=is_new)["y"]
    return y


def rnn_step(
    input: Tensor, weight: Tensor, states: Tensor, slots: Tensor | None = None, *, is_new: Tensor | None = None
) -> Tensor:
    """`rnn` for decoding: updates `states[slots]` in place, and returns the outputs.

    The tokens are `[batch, length, ...]`. `slots` and `is_new` are integers, `[batch]`. A negative slot is padding, and
    gets zeros. Where `is_new` is not 0, the state starts at zero. Without `slots`, the pool is the batch.
    """
    y: Tensor = _rnn_step(*autocast(input), weight, states=states, slots=slots, is_new=is_new)["y"]
    return y


def gru_step(
    input: Tensor,
    weight: Tensor,
    forget_input: Tensor,
    forget_weight: Tensor,
    reset_input: Tensor,
    reset_weight: Tensor,
    states: Tensor,
    slots: Tensor | None = None,
    *,
    is_new: Tensor | None = None,
) -> Tensor:
    """`gru` with the pool of `rnn_step`."""
    input, forget_input, reset_input = autocast(input, forget_input, reset_input)
    inputs = input, weight, forget_input, forget_weight, reset_input, reset_weight
    y: Tensor = _gru_step(*inputs, states=states, slots=slots, is_new=is_new)["y"]
    return y


def m2rnn_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    weight: Tensor,
    forget_input: Tensor,
    states: Tensor,
    slots: Tensor | None = None,
    *,
    is_new: Tensor | None = None,
) -> Tensor:
    """`m2rnn` with the pool of `rnn_step`."""
    inputs = *autocast(query, key, value), weight, forget_input
    y: Tensor = _m2rnn_step(*inputs, states=states, slots=slots, is_new=is_new)["y"]
    return y
