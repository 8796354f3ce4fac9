"""What code that was written for XMA relies on."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import xma_rs
from xma_rs import KernelBackend, functional, layers

SIGNATURES = {
    functional.rmsnorm: "x, weight, eps=None, memory_efficient=False, *, kernel_backend=None",
    functional.fused_residual_add_rmsnorm: (
        "x, residual, weight, eps, multiplier=None, memory_efficient=False, *, kernel_backend=None"
    ),
    functional.swiglu: "gate, up, *, kernel_backend=None",
    functional.swiglu_packed: "x, *, kernel_backend=None",
    functional.cross_entropy: "x, labels, reduction='mean', logits_multiplier=None, *, kernel_backend=None",
    functional.fused_linear_cross_entropy: (
        "x, weight, labels, reduction='mean', logits_multiplier=None, *, kernel_backend=None"
    ),
    layers.m2rnn: (
        "query, key, value, weight, forget_input, input_state=None, gradient_clipping=None, cu_seqlens=None, "
        "max_seqlen=None, *, kernel_backend=None"
    ),
    layers.M2RNN: (
        "input_size, key_head_dim, value_head_dim, output_size, num_query_heads, num_key_heads, num_value_heads, "
        "num_forget_input_heads, num_weight_heads, add_bias, gradient_clipping, kernel_size=None, "
        "conv_activation_function=None"
    ),
    layers.M2RNN.forward: (
        "self, input, input_state=None, conv_state=None, cu_seqlens=None, max_seqlen=None, output_conv_state=False, "
        "*, kernel_backend=None"
    ),
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__qualname__)
def test_our_options_come_after_xmas_as_keywords(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    count = len([name for name in SIGNATURES[function].split(", ") if name != "*"])
    assert str(inspect.Signature(bare[:count])) == f"({SIGNATURES[function]})"
    assert all(p.kind == p.KEYWORD_ONLY and p.default is not p.empty for p in bare[count:])


def shapes(module):
    return {name: list(tensor.shape) for name, tensor in module.state_dict().items()}


def test_state_dicts():
    assert shapes(layers.M2RNN(12, 8, 4, 10, 1, 2, 4, 2, 4, True, None, 3, "silu")) == {
        "state_weight": [4, 4, 4],
        "input_projection.weight": [42, 12],
        "input_projection.bias": [42],
        "output_projection.weight": [10, 16],
        "conv1d.weight": [40, 1, 3],
        "conv1d.bias": [40],
    }
    sizes = {f"{part}.{axis}_array": [4] for part in ("c_fc", "c_proj") for axis in "NK"}
    weights = {"gate.weight": [4, 8], "c_fc.weight": [4, 12, 8], "c_proj.weight": [4, 8, 6]}
    assert shapes(layers.MoE(4, 2, 8, 6, torch.relu, True, False, 0.02)) == sizes | weights


def test_the_sum_is_none_without_a_residual():
    x = torch.randn(2, 8)
    y, total = functional.fused_residual_add_rmsnorm(x, None, None, None)
    assert total is None and torch.equal(y, functional.rmsnorm(x, None))


@pytest.mark.parametrize("name", ["cuda", "rocm", "torch", "triton"])
def test_kernel_backends(name):
    x = torch.randn(2, 8)
    assert torch.equal(functional.swiglu(x, x, kernel_backend=KernelBackend(name)), functional.swiglu(x, x))


MISSING = {
    **{name: getattr(functional, name) for name in ("softmax", "p_norm", "continuous_count", "pack_sequence")},
    **{name: getattr(layers, name) for name in ("rnn", "gru", "linear_attention", "RNN", "GRU", "LinearAttention")},
    "MoE": layers.MoE(4, 2, 8, 6, torch.relu, True, False, 0.02),
    "DepthwiseCausalConvolution": layers.M2RNN(8, 4, 4, 8, 1, 1, 1, 1, 1, False, None, 3),
}


@pytest.mark.parametrize("name", MISSING)
def test_an_op_without_a_kernel_says_so(name):
    with pytest.raises(NotImplementedError, match=f"{name}: this release of xma_rs has no kernel"):
        MISSING[name](torch.ones(1, 2, 8))


def test_install():
    script = """
import sys, types, xma_rs
sys.modules["xma"] = types.ModuleType("xma")
try:
    xma_rs.install()
except RuntimeError as error:
    print(error)
del sys.modules["xma"]
xma_rs.install()
xma_rs.install()
import xma.functional
from xma import KernelBackend
from xma.layers import m2rnn
from xma.layers.depthwise_causal_convolution import DepthwiseCausalConvolution
from xma.layers.moe import down_projection_experts, up_projection_experts
print(xma.functional is xma_rs.functional, KernelBackend is xma_rs.KernelBackend, m2rnn is xma_rs.layers.m2rnn)
"""
    refusal, identities = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert "has been imported already" in refusal and identities == "True True True"


def test_the_package_is_typed():
    assert Path(xma_rs.__file__).with_name("py.typed").is_file()
