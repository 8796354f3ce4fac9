import re

import pytest
import torch
from calls import CALLS

import xma_rs
from xma_rs import KernelBackend, functional, layers, optimizers
from xma_rs.layers import moe


def m2rnn_with(x, **changes):
    names = "query", "key", "value", "weight", "forget_input", "input_state"
    return layers.m2rnn(**dict(zip(names, CALLS["m2rnn"].inputs(x.device))) | changes)


def descend(weights, gradients, buffers=(), momentum=0.0, nesterov=False):
    optimizers.sgd(weights, gradients, buffers, 0.1, 0.0, momentum, 0.0, nesterov, False, 1)


REFUSALS = {
    "rmsnorm: `weight` has shape [7]; expected [8]": lambda x, _: functional.rmsnorm(x, x[0, :7]),
    "rmsnorm: `x` has dtype torch.float64": lambda x, _: functional.rmsnorm(x.double(), None),
    "rmsnorm: `x` has shape []": lambda x, _: functional.rmsnorm(x[0, 0], None),
    "rmsnorm: `eps` has value -1": lambda x, _: functional.rmsnorm(x, None, -1.0),
    "fused_residual_add_rmsnorm: `residual` has shape [2, 8]": lambda x, _: functional.fused_residual_add_rmsnorm(
        x, x[:2], None, None
    ),
    "swiglu: `up` has shape [8]": lambda x, _: functional.swiglu(x, x[0]),
    "swiglu: `gate` has dtype i64": lambda x, _: functional.swiglu(x.long(), x),
    'swiglu: `activation` has value "swish"; expected one of': lambda x, _: functional.swiglu(x, x, activation="swish"),
    "swiglu_packed: `x` has shape [4, 7]": lambda x, _: functional.swiglu_packed(x[:, :7]),
    "swiglu_packed: `x` has shape []": lambda x, _: functional.swiglu_packed(x[0, 0]),
    "cross_entropy: `labels` has dtype f32": lambda x, labels: functional.cross_entropy(x, labels.float()),
    "cross_entropy: `labels` has shape [3]": lambda x, labels: functional.cross_entropy(x, labels[:3]),
    'cross_entropy: `reduction` has value "avg"': lambda x, labels: functional.cross_entropy(x, labels, "avg"),
    "fused_linear_cross_entropy: `weight` has dtype f16": lambda x, labels: functional.fused_linear_cross_entropy(
        x, x.half(), labels
    ),
    "m2rnn: `k` has shape [4, 8]; expected [batch, length, heads, key]": lambda x, _: m2rnn_with(x, key=x),
    "m2rnn: `forget` has 3 heads": lambda x, _: m2rnn_with(x, forget_input=x.new_zeros(2, 9, 3)),
    "m2rnn: `state` has shape [4, 8]": lambda x, _: m2rnn_with(x, input_state=x),
    "rmsnorm: `kernel_backend` has value": lambda x, _: functional.rmsnorm(x, None, kernel_backend=KernelBackend.nki),
    "M2RNN: the numbers of heads": lambda *_: layers.M2RNN(8, 4, 4, 8, 3, 1, 4, 4, 4, False, None),
    "softmax: `multiplier` has value inf": lambda x, _: functional.softmax(x, torch.inf),
    "p_norm: `p` has value 0": lambda x, _: functional.p_norm(x, p=0),
    'p_norm: `p` has value "fro"': lambda x, _: functional.p_norm(x, p="fro"),
    "continuous_count: `x` has dtype f32": lambda x, _: functional.continuous_count(x, 4),
    "continuous_count: `bins` has value -1": lambda _, labels: functional.continuous_count(labels, -1),
    "pack_sequence: `inputs` is a tensor": lambda x, labels: functional.pack_sequence(x, labels, 3),
    "pack_sequence: `x` has shape [8]": lambda x, labels: functional.pack_sequence([x[0]], labels, 3),
    "pack_sequence: `cu_seqlens` has shape [4]": lambda x, labels: functional.pack_sequence([x], labels, 3),
    "unpack_sequence: `cu_seqlens` has shape [4]": lambda x, labels: functional.unpack_sequence([x], labels, 2, 1),
    "rnn: `x` has shape [4, 8]; expected [batch, length, heads, size]": lambda x, _: layers.rnn(x, x[None]),
    "rnn: `weight` has shape [1, 4, 8]": lambda x, _: layers.rnn(x[None, None], x[None]),
    "gru: `reset_x` has shape [4, 8]": lambda x, _: layers.gru(*[x[None, None], x[None]] * 2, x, x[None]),
    "linear_attention: `q` has shape [4, 8]; expected [tokens, heads, key]": lambda x, labels: layers.linear_attention(
        x, x, x, None, None, labels
    ),
    "causal_conv1d: `weight` has shape [8, 0]": lambda x, _: layers.causal_conv1d(
        x[None], x.T[:, :0], output_state=True
    ),
    "the activation has value 'mish'": lambda *_: layers.DepthwiseCausalConvolution(8, 3, "mish", False),
    "RNN: `conv_state` was given": lambda x, _: layers.RNN(8, 4, 8, 1, 1, False, None).to(x.device)(x[None], None, x),
    "GRU: `state_head_dim` has value 0": lambda *_: layers.GRU(8, 0, 8, 1, 1, 1, 1, 1, 1, False, None),
    "route: `top_k` has value 9": lambda x, _: moe.route(x, 9),
    "MoE: `is_glu` has value False": lambda *_: layers.MoE(4, 2, 8, 6, "swiglu", False, False, 0.02),
    "MoE: `x` has shape [4, 8]": lambda x, _: layers.MoE(4, 2, 4, 6, "relu", False, False, 0.02)(x),
    "`weight` has shape [4, 8, 6]": lambda x, _: layers.MoE(4, 2, 8, 6, torch.relu, True, False, 0.02).to(x.device)(x),
    "sgd: `grads` has 0 tensors": lambda x, _: descend([x], []),
    "sgd: `momentum_buffer_list` has 0 tensors": lambda x, _: descend([x], [x + 1], [None], momentum=0.9),
    "sgd: `gradient` has shape [8]": lambda x, _: descend([x], [x[0] + 1]),
    "sgd: `nesterov` has value true": lambda x, _: descend([x], [x + 1], nesterov=True),
    "sgd: `weight` has memory that overlaps another `weight`": lambda x, _: descend([x, x], [x + 1, x + 2]),
    "devices": lambda x, _: functional.swiglu(x, x.to("meta")),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_named(message, device):
    x, labels = torch.randn(4, 8, device=device), torch.arange(4, device=device)
    with pytest.raises(ValueError, match=re.escape(message)):
        REFUSALS[message](x, labels)


NUMBERS = {
    "softmax: `multiplier`": lambda x, number: functional.softmax(x, number),
    "rmsnorm: `eps`": lambda x, number: functional.rmsnorm(x, None, number),
    "p_norm: `p`": lambda x, number: functional.p_norm(x, p=number),
    "rope: `theta`": lambda x, number: functional.rope(x[:, None], torch.arange(4, device=x.device), number),
    "attention: `scale`": lambda x, number: functional.attention(*[x[None, :, None]] * 3, scale=number),
    "linear_attention: `scale`": lambda x, number: layers.linear_attention(*[x[None, :, None]] * 3, None, number)[0],
}


@pytest.mark.parametrize("argument", NUMBERS)
def test_a_tensor_given_for_a_number_must_be_constant(argument, device):
    x, call = torch.randn(4, 8, device=device), NUMBERS[argument]
    learned = torch.nn.Parameter(torch.tensor(2.0, device=device))
    with pytest.raises(ValueError, match=f"{argument} has requires_grad"):
        call(x, learned)
    assert torch.equal(call(x, learned.detach()), call(x, 2.0))


def test_arguments_of_the_wrong_type_are_named(device):
    x = torch.randn(4, 8, device=device)
    with pytest.raises(TypeError, match=re.escape("route: `top_k` has value 2.0; expected an integer")):
        moe.route(x, 2.0)
    with pytest.raises(TypeError, match="expected a tensor, not float"):
        functional.rmsnorm(x, 1.0)


def test_a_sparse_tensor_is_refused_in_one_line(device):
    x = torch.randn(4, 8, device=device)
    for inputs in (x, x.to_sparse()), (x.to_sparse(), x):
        with pytest.raises(RuntimeError, match=r"\A.*storage\Z"):
            functional.swiglu(*inputs)


def test_freed_storage_is_refused(device):
    x = torch.randn(4, 8, device=device)
    x.untyped_storage().resize_(0)
    try:
        functional.rmsnorm(x, None)
        message = ""
    except ValueError as error:
        message = str(error)
    # Keeps pytest from printing it.
    del x
    assert "rmsnorm: `x` has no memory" in message


def test_a_bad_label_raises_once(device):
    x = torch.randn(2, 8, device=device)
    with pytest.raises(RuntimeError, match="cross_entropy: `labels` held a value out of range"):
        functional.cross_entropy(x, torch.tensor([1, 8], device=device))
        xma_rs.check()
    assert functional.cross_entropy(x, torch.tensor([1, 7], device=device)).isfinite()
    xma_rs.check()


def test_bad_offsets_raise(device):
    *tensors, offsets = CALLS["m2rnn-packed"].inputs(device)
    with pytest.raises(RuntimeError, match="m2rnn: `cu_seqlens` held a value out of range"):
        layers.m2rnn(*tensors, cu_seqlens=offsets * 2)
        xma_rs.check()
    xma_rs.check()


def test_bad_routing_raises(device):
    x, weights, chosen, *parameters = CALLS["experts"].inputs(device)
    with pytest.raises(RuntimeError, match="`experts` held a value out of range"):
        moe.run_experts(x, weights, chosen + 2, *parameters[:2])
        xma_rs.check()
    order, ends = torch.tensor([0, 7], device=device), torch.full([6], 2, device=device)
    with pytest.raises(RuntimeError, match="`places` held a value out of range"):
        moe.down_projection_experts(x[:2], parameters[1], 1, order, order, ends, weights[:1, :2])
        xma_rs.check()
    xma_rs.check()


def test_scratch_that_cannot_be_had_is_an_error(device):
    x, weight = torch.ones(1, 1, device=device).expand(2**20, 1), torch.ones(1, 1, device=device).expand(2**26, 1)
    labels = torch.zeros(2**20, dtype=torch.int64, device=device)
    with pytest.raises(RuntimeError, match=f"{2**48} bytes"):
        functional.fused_linear_cross_entropy(x, weight, labels, scratch_budget=2**60)
    assert functional.fused_linear_cross_entropy(x[:2], weight[:1], labels[:2]).abs() < 1e-6


def test_swiglu_mlp_names_what_does_not_fit(device):
    x, w, w3, bias = (torch.randn(shape, device=device) for shape in [(3, 8), (6, 8), (8, 3), (6,)])
    with pytest.raises(
        ValueError, match=r"swiglu_mlp: `w1` has shape \[5, 8\]; expected \[6, 8\], which is \[2 \* inner"
    ):
        functional.swiglu_mlp(x, w[:5], None, None, None, w3, None)
    with pytest.raises(ValueError, match="swiglu_mlp: `b2` has a value"):
        functional.swiglu_mlp(x, w, bias, None, bias, w3, None)
    with pytest.raises(ValueError, match=r"swiglu_mlp: `b[12]` has shape"):
        functional.swiglu_mlp(x, w, bias[:5], None, None, w3, None)
    with pytest.raises(ValueError, match=r"swiglu_mlp: `w3` has shape \[8, 3\]; expected \[8, 6\], which"):
        functional.swiglu_mlp(x, w, None, w, None, w3, None)
