"""Sequence mixers and the mixture of experts, as functions and as modules."""

from .._arguments import without_kernel
from .depthwise_causal_convolution import DepthwiseCausalConvolution
from .m2rnn import M2RNN, m2rnn
from .moe import MoE

__all__ = [
    "GRU",
    "M2RNN",
    "RNN",
    "DepthwiseCausalConvolution",
    "LinearAttention",
    "MoE",
    "gru",
    "linear_attention",
    "m2rnn",
    "rnn",
]

GRU = without_kernel("GRU")
LinearAttention = without_kernel("LinearAttention")
RNN = without_kernel("RNN")
gru = without_kernel("gru")
linear_attention = without_kernel("linear_attention")
rnn = without_kernel("rnn")
