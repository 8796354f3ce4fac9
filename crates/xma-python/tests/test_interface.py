"""What code that was written for XMA relies on."""

import inspect
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import xma_rs
from xma_rs import KernelBackend, functional, layers, optimizers
from xma_rs.layers import moe

SCAN = "input_state=None, gradient_clipping=None, cu_seqlens=None, max_seqlen=None, *, kernel_backend=None"
CONVOLUTION = "kernel_size=None, conv_activation_function=None"
FORWARD = "self, input, input_state=None, conv_state=None, cu_seqlens=None, max_seqlen=None, output_conv_state=False"
SORTED = "x, expert_weights, k, sorted_expert_idxs, sorted_scattered_idxs, expert_offsets"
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
    functional.softmax: "x, logits_multiplier=None, *, kernel_backend=None",
    functional.p_norm: "x, multiplier=None, p=2, output_dtype=torch.float32, eps=None, *, kernel_backend=None",
    functional.continuous_count: "x, bins, *, kernel_backend=None",
    functional.pack_sequence: "inputs, cu_seqlens, total_tokens, padding_side='left', *, kernel_backend=None",
    functional.unpack_sequence: (
        "inputs, cu_seqlens, batch_size, sequence_length, padding_side='left', *, kernel_backend=None"
    ),
    layers.m2rnn: f"query, key, value, weight, forget_input, {SCAN}",
    layers.rnn: f"input, weight, {SCAN}",
    layers.gru: f"input, weight, forget_input, forget_weight, reset_input, reset_weight, {SCAN}",
    layers.linear_attention: (
        "query, key, value, input_state, attention_multiplier=None, cu_seqlens=None, max_seqlen=None, "
        "output_state=False, *, kernel_backend=None"
    ),
    layers.M2RNN: (
        "input_size, key_head_dim, value_head_dim, output_size, num_query_heads, num_key_heads, num_value_heads, "
        f"num_forget_input_heads, num_weight_heads, add_bias, gradient_clipping, {CONVOLUTION}"
    ),
    layers.RNN: (
        "input_size, state_head_dim, output_size, num_input_heads, num_weight_heads, add_bias, gradient_clipping, "
        f"{CONVOLUTION}"
    ),
    layers.GRU: (
        "input_size, state_head_dim, output_size, num_input_heads, num_forget_input_heads, num_reset_input_heads, "
        f"num_weight_heads, num_forget_weight_heads, num_reset_weight_heads, add_bias, gradient_clipping, {CONVOLUTION}"
    ),
    layers.LinearAttention: (
        "input_size, key_head_dim, value_head_dim, output_size, num_query_heads, num_key_heads, num_value_heads, "
        f"add_bias, {CONVOLUTION}"
    ),
    **{layer.forward: f"{FORWARD}, *, kernel_backend=None" for layer in (layers.M2RNN, layers.RNN, layers.GRU)},
    layers.LinearAttention.forward: f"{FORWARD}, output_state=False, *, kernel_backend=None",
    layers.DepthwiseCausalConvolution: "hidden_size, kernel_size, activation_function, add_bias",
    layers.DepthwiseCausalConvolution.forward: (
        "self, x, input_state=None, attention_mask=None, output_state=False, *, kernel_backend=None"
    ),
    layers.MoE: (
        "num_experts, num_experts_per_tok, hidden_size, intermediate_size, activation_function, is_glu, add_bias, std"
    ),
    layers.MoE.forward: "self, x, *, kernel_backend=None",
    moe.up_projection_experts: SORTED,
    moe.down_projection_experts: f"{SORTED}, router_weights",
    optimizers.sgd: (
        "params, grads, momentum_buffer_list, lr, weight_decay, momentum, dampening, nesterov, maximize, step, *, "
        "kernel_backend=None"
    ),
    optimizers.SGDParamsGroup: (
        "params, lr, momentum, dampening, weight_decay, nesterov, maximize, step=0, _lazy_init=False"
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
    projections = {"input_projection.weight": [20, 12], "output_projection.weight": [10, 8]}
    weights = {"state_weight": [2, 4, 4], "forget_weight": [1, 4, 4], "reset_weight": [2, 4, 4]}
    convolved = layers.GRU(12, 4, 10, 1, 2, 2, 2, 1, 2, False, None, 3)
    assert shapes(convolved) == projections | weights | {"conv1d.weight": [4, 1, 3]}
    biases = {"input_projection.bias": [20], "output_projection.bias": [10]}
    assert shapes(layers.LinearAttention(12, 4, 4, 10, 1, 2, 2, True)) == projections | biases
    assert list(shapes(layers.RNN(12, 4, 10, 1, 2, False, None))) == ["state_weight", *projections]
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


def test_the_accelerator_and_the_seed():
    assert xma_rs.Accelerator.get_kernel_backend().verify_accelerator() and not KernelBackend.nki.verify_accelerator()
    assert KernelBackend.triton.get_compatible_accelerator() is xma_rs.Accelerator.get_accelerator()
    draws = []
    for seed in 3, 3, 4:
        xma_rs.set_seed(seed)
        draws.append((random.random(), torch.rand(1, device=xma_rs.Accelerator.get_current_device()).item()))
    assert draws[0] == draws[1] and not set(draws[0]) & set(draws[2])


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
from xma.optimizers import SGD, SGDParamsGroup
print(xma.functional is xma_rs.functional, KernelBackend is xma_rs.KernelBackend, m2rnn is xma_rs.layers.m2rnn)
"""
    refusal, identities = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert "has been imported already" in refusal and identities == "True True True"


def test_the_package_is_typed():
    assert Path(xma_rs.__file__).with_name("py.typed").is_file()
