"""The modules, beside their definitions in terms of spec/reference.py."""

import copy
import pickle

import pytest
import reference
import torch
import torch.nn.functional as F
from calls import OurOps, assert_near, assert_same_bits, gradients
from torch.optim import swa_utils

from xma_rs import layers
from xma_rs.layers import moe


def heads(x, size):
    return x.unflatten(-1, (-1, size))


def m2rnn(weights, x, forget):
    q, k, v = x.split([8, 16, 16], -1)
    return reference.m2rnn(heads(q, 8), heads(k, 8), heads(v, 4), weights["state_weight"], forget)


def gru(weights, x, gates):
    inputs = (heads(part, 4) for part in (x, *gates.split([4, 16], -1)))
    matrices = (weights[f"{name}_weight"] for name in ("state", "forget", "reset"))
    return reference.gru(*(tensor for pair in zip(inputs, matrices) for tensor in pair))


def linear_attention(weights, x, _):
    q, k, v = x.split([8, 16, 16], -1)
    return reference.linear_attention(heads(q, 8), heads(k, 8), heads(v, 4))


# Each layer, the width that its convolution covers, and its op on that part of the projection and on the rest.
MIXERS = {
    "m2rnn": (lambda *conv: layers.M2RNN(12, 8, 4, 10, 1, 2, 4, 2, 4, True, None, *conv), 40, m2rnn),
    "m2rnn-sigmoid": (
        lambda *conv: layers.M2RNN(12, 8, 4, 10, 1, 2, 4, 2, 4, True, None, *conv, forget_sigmoid=True),
        40,
        lambda weights, x, forget: m2rnn(weights, x, forget.sigmoid()),
    ),
    "rnn": (
        lambda *conv: layers.RNN(12, 4, 10, 2, 4, True, None, *conv),
        8,
        lambda weights, x, _: reference.rnn(heads(x, 4), weights["state_weight"]),
    ),
    "gru": (lambda *conv: layers.GRU(12, 4, 10, 2, 1, 4, 4, 2, 1, True, None, *conv), 8, gru),
    "linear_attention": (
        lambda *conv: layers.LinearAttention(12, 8, 4, 10, 1, 2, 4, True, *conv),
        40,
        linear_attention,
    ),
}
each_mixer = pytest.mark.parametrize("name", MIXERS)


def run(layer, *arguments, **keywords):
    always = {"output_state": True} if isinstance(layer, layers.LinearAttention) else {}
    return layer(*arguments, **keywords, **always)


def in_float64(layer):
    return {name: weight.detach().cpu().double().requires_grad_() for name, weight in layer.named_parameters()}


def with_gradients(outputs, parameters):
    return [*outputs, *gradients(outputs, list(parameters))]


@each_mixer
@pytest.mark.parametrize("convolution", [(), (3, "swish")], ids=["plain", "convolved"])
def test_a_mixer(name, convolution, device):
    build, convolved, op = MIXERS[name]
    layer, x = build(*convolution).to(device), torch.randn(2, 5, 12)
    # M2RNN's gate starts as a constant.
    layer.input_projection.reset_parameters()
    weights = in_float64(layer)
    projected = F.linear(x.double(), weights["input_projection.weight"], weights["input_projection.bias"])
    mixed, rest = projected.tensor_split([convolved], -1)
    if convolution:
        mixed = reference.causal_conv1d(mixed, weights["conv1d.weight"][:, 0], weights["conv1d.bias"], None, "silu")[
            "y"
        ]
    y, state = op(weights, mixed, rest).values()
    y = F.linear(y.flatten(-2), weights["output_projection.weight"], weights.get("output_projection.bias"))
    *found, conv_state = run(layer, x.to(device))
    assert conv_state is None
    assert_near(with_gradients(found, layer.parameters()), with_gradients([y, state], weights.values()), torch.float32)


@each_mixer
def test_token_by_token_and_packed_give_what_one_call_does(name, device):
    layer, x = MIXERS[name][0](3).to(device), torch.randn(2, 5, 12, device=device)
    whole, outputs, states = run(layer, x, output_conv_state=True), [], [None, None]
    for token in x.split(1, 1):
        y, *states = run(layer, token, *states, output_conv_state=True)
        outputs.append(y)
    assert_near([torch.cat(outputs, 1), *states], whole, torch.float32)
    y, *states = run(layer, x.flatten(0, 1), None, None, torch.tensor([0, 5, 10], device=device), 5, True)
    assert_near([y.view(2, 5, 10), *states], whole, torch.float32)


def test_a_padded_projection_is_aligned_and_gives_way_to_hooks(device):
    layer, x, hooked = MIXERS["m2rnn"][0]().to(device), torch.randn(2, 5, 12, device=device), []
    with OurOps() as recorded:
        padded = layer(x)[0]
    assert recorded.calls[0][1][0].stride(1) == 48
    layer.input_projection.register_forward_hook(lambda *arguments: hooked.append(arguments[-1].shape[-1]))
    assert_near([layer(x)[0]], [padded], torch.float32)
    assert hooked == [42]


def test_linear_attention_has_a_state_only_on_request(device):
    assert MIXERS["linear_attention"][0]().to(device)(torch.randn(2, 5, 12, device=device))[1:] == (None, None)


def test_every_state_weight_is_initialised():
    layer = layers.GRU(8, 32, 8, 1, 1, 1, 4, 4, 4, False, None)
    for weight in layer.state_weight, layer.forget_weight, layer.reset_weight:
        assert torch.linalg.matrix_norm(weight, 2).sub(1).abs().max() < 0.25


def test_the_convolution_masks_a_single_sequence(device):
    layer = layers.DepthwiseCausalConvolution(1, 3, None, False).to(device)
    torch.nn.init.ones_(layer.weight)
    x, mask = torch.tensor([[[100.0], [1], [2]]], device=device), torch.tensor([[0, 1, 1]], device=device)
    assert layer(x, None, mask)[0].flatten().tolist() == [0, 1, 3]
    with pytest.raises(ValueError, match=r"`attention_mask` has shape \[1, 3\]; expected \[1, 1\]"):
        layer(x[:, 2:], None, mask)


@pytest.mark.parametrize("mask", [[[0, 0, 1, 1], [1, 0, 1, 0]], [[0, 1, 1]], [[0], [1]], [[0]]], ids=str)
@pytest.mark.parametrize("hidden", [100.0, torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_nothing_under_the_convolutions_mask_spreads(mask, hidden, dtype, device):
    layer, mask = layers.DepthwiseCausalConvolution(6, 3, "silu", True).to(device), torch.tensor(mask, device=device)
    keep, state = mask[..., None].bool(), torch.randn(len(mask), 6, 2, device=device, requires_grad=True)
    x, dy = torch.randn(2, *mask.shape, 6, device=device) * keep

    def results(x, dy, mask):
        x = x.clone().requires_grad_()
        y, final = layer(x, state, mask, True)
        return [y, final, *torch.autograd.grad([y, final], [x, state, *layer.parameters()], [dy, final.detach()])]

    y, final, dx, *rest = results(x, dy, None)
    found = results(x.where(keep, hidden), dy.where(keep, hidden), mask.to(dtype))
    assert_near(found, [y * keep, final, dx * keep, *rest], torch.float32)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("convolution", [(), (4, "silu")], ids=["plain", "convolved"])
def test_a_new_m2rnn_is_stable_and_its_gate_learns(bias, convolution, device):
    layer = layers.M2RNN(64, 16, 16, 64, 8, 8, 8, 8, 8, bias, None, *convolution).to(device)
    tokens = F.rms_norm(torch.randn(8, 1, 64, device=device), [64]).expand(8, 256, 64)
    for x in tokens, 30 * tokens:
        y, state, _ = layer(x)
        assert y.isfinite().all() and state.abs().max() <= 1
    layer(tokens)[0].square().mean().backward()
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())
    assert layer.input_projection.weight.grad[-8:].all()


@pytest.mark.parametrize("name", [*MIXERS, "moe"])
def test_a_layer_is_pickled_copied_and_averaged(name):
    layer = MIXERS[name][0](3) if name in MIXERS else layers.MoE(5, 2, 12, 6, "swiglu", True, True, 0.3)
    copies = [pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)]
    for options in {}, {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.5)}:
        copies.append(swa_utils.AveragedModel(layer, use_buffers=True, **options))
        for _ in range(3):
            copies[-1].update_parameters(layer)
    copies.append(copy.deepcopy(layer))
    saved = pickle.loads(pickle.dumps(layer.state_dict()))
    copies[-1].load_state_dict({key: (value + value) / 2 for key, value in saved.items()})
    x = torch.randn(2, 5, 12)
    assert_near([other(x)[0] for other in copies], [layer(x)[0]] * len(copies), torch.float32)


@pytest.mark.parametrize("assign", [False, True])
def test_experts_load_a_checkpoint_with_uint32_buffers(assign):
    old, new = (layers.MoE(5, 2, 12, 6, "swiglu", True, True, 0.3) for _ in range(2))
    new.load_state_dict(old.state_dict() | {key: t.to(torch.uint32) for key, t in old.named_buffers()}, assign=assign)
    assert {buffer.dtype for buffer in new.buffers()} == {torch.int32}
    assert_same_bits(list(new.state_dict().values()), list(old.state_dict().values()))


@pytest.mark.parametrize(
    ("activation", "definition"),
    [
        ("swiglu", ("silu", "interleaved")),
        ("geglu_tanh_halves", ("gelu_tanh", "halves")),
        ("gelu_tanh", ("gelu_tanh", None)),
        (lambda x: F.relu(x[:, ::2]) * x[:, 1::2], ("relu", "interleaved")),
    ],
)
def test_the_mixture_of_experts(activation, definition, device):
    layer, x = layers.MoE(5, 2, 12, 6, activation, bool(definition[1]), True, 0.3).to(device), torch.randn(2, 7, 12)
    for bias in layer.c_fc.bias, layer.c_proj.bias:
        torch.nn.init.normal_(bias)
    weights = in_float64(layer)
    gate, up, up_bias, down, down_bias = weights.values()
    y, logits = reference.moe(x.double().flatten(0, 1), gate, up, down, 2, *definition, up_bias, down_bias).values()
    expected = with_gradients([y.view(x.shape), logits], weights.values())
    assert_near(with_gradients(layer(x.to(device)), layer.parameters()), expected, torch.float32)


def test_experts_with_xmas_own_description_of_the_routing(device):
    layer = layers.MoE(5, 2, 12, 6, torch.tanh, False, True, 0.3).to(device)
    x = torch.randn(14, 12, device=device, requires_grad=True)

    def by_hand(x):
        weights, chosen = moe.route(layer.gate(x), 2)
        routing = *chosen.flatten().sort(stable=True), torch.histc(chosen.float(), 5, 0, 4).long().cumsum(0)
        hidden = layer.c_fc.up_projection_triton_forward(x, 2, *routing)
        return layer.c_proj.down_projection_triton_forward(hidden.tanh(), 1, *routing, weights)

    variables = [x, *layer.parameters()]
    assert_same_bits(with_gradients([by_hand(x)], variables), with_gradients([layer(x)[0]], variables))


def test_padding_changes_neither_router_loss(device):
    logits = torch.randn(9, 6, device=device, requires_grad=True)
    chosen = moe.route(logits, 2)[1]
    padded = F.pad(logits, (0, 0, 2, 3), value=torch.nan), F.pad(chosen, (0, 1, 2, 3), value=-1)
    found, expected = (with_gradients(moe.router_losses(*inputs), [logits]) for inputs in (padded, (logits, chosen)))
    assert_near(found, expected, torch.float32)
