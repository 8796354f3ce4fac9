import json
from pathlib import Path

import pytest
import reference
import torch
from calls import CALLS, TOLERANCES, assert_near, assert_same_bits, results, seeds_for
from safetensors import safe_open

from xma_rs import functional, layers
from xma_rs.layers import moe


def recurrence(function, *names, **fixed):
    def run(**arguments):
        positional = [arguments.pop(name, None) for name in names]
        return dict(zip(("y", "state"), function(*positional, **arguments, **fixed)))

    return run


def mixture(x, gate, up, down, top_k, activation="silu", glu="interleaved", **biases):
    if glu:
        gated = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh", "relu": "reglu"}[activation]
        activation = gated + "_halves" * (glu == "halves")
    logits = x.float() @ gate.float().T
    return {"y": moe.run_experts(x, *moe.route(logits, top_k), up, down, activation, **biases), "router_logits": logits}


GOLDEN_OPS = {
    "rmsnorm": lambda x, eps, weight=None, residual=None, multiplier=None, **options: dict(
        zip(("y", "residual"), functional.fused_residual_add_rmsnorm(x, residual, weight, eps, multiplier, **options))
    ),
    "swiglu": lambda **arguments: {"y": functional.swiglu(**arguments)},
    "swiglu_packed": lambda **arguments: {"y": functional.swiglu_packed(**arguments)},
    "cross_entropy": lambda multiplier=None, **arguments: {
        "loss": functional.cross_entropy(logits_multiplier=multiplier, **arguments)
    },
    "fused_linear_cross_entropy": lambda multiplier=None, **arguments: {
        "loss": functional.fused_linear_cross_entropy(logits_multiplier=multiplier, **arguments)
    },
    "softmax": lambda x, multiplier=None: {"y": functional.softmax(x, multiplier)},
    "rope": lambda **arguments: {"y": functional.rope(**arguments)},
    "p_norm": lambda **arguments: {"y": functional.p_norm(**arguments)},
    "continuous_count": lambda **arguments: {"counts": functional.continuous_count(**arguments)},
    "pack_sequence": lambda x, cu_seqlens, **options: {
        "y": functional.pack_sequence([x], cu_seqlens, int(cu_seqlens[-1]), **options)[0]
    },
    "unpack_sequence": lambda x, cu_seqlens, **options: {
        "y": functional.unpack_sequence([x], cu_seqlens, len(cu_seqlens) - 1, **options)[0]
    },
    "m2rnn": recurrence(layers.m2rnn, "q", "k", "v", "weight", "forget", "state"),
    "rnn": recurrence(layers.rnn, "x", "weight", "state"),
    "gru": recurrence(layers.gru, "x", "weight", "forget_x", "forget_weight", "reset_x", "reset_weight", "state"),
    "linear_attention": recurrence(layers.linear_attention, "q", "k", "v", "state", "multiplier", output_state=True),
    "causal_conv1d": recurrence(layers.causal_conv1d, "x", "weight", "bias", "state", output_state=True),
    "moe": mixture,
    "paged_attention": torch.no_grad()(lambda **arguments: {"y": functional.paged_attention(**arguments)}),
    "attention": lambda **arguments: {"y": functional.attention(**arguments)},
}
GOLDEN = [path for op in GOLDEN_OPS for path in sorted(Path(reference.__file__).parent.glob(f"golden/{op}/*"))]
assert {path.parent.name for path in GOLDEN} == set(GOLDEN_OPS)

each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


@each_dtype
@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: f"{path.parent.name}.{path.stem}")
def test_golden(path, dtype, device):
    groups = {"in": {}, "out": {}, "dout": {}, "din": {}}
    with safe_open(path, "pt") as file:
        op, options = file.metadata()["op"], json.loads(file.metadata()["options"])
        for key in file.keys():  # noqa: SIM118
            group, _, name = key.partition(".")
            groups[group][name] = file.get_tensor(key).to(device)
    inputs = {name: t.to(dtype).requires_grad_() if t.is_floating_point() else t for name, t in groups["in"].items()}
    named = GOLDEN_OPS[op](**inputs, **options)
    outputs, seeded = ([named[name] for name in groups[group]] for group in ("out", "dout"))
    seeds = [seed.to(y.dtype) for seed, y in zip(groups["dout"].values(), seeded)]
    gradients = torch.autograd.grad(seeded, [inputs[name] for name in groups["din"]], seeds) if seeded else []
    assert_near([*outputs, *gradients], [*groups["out"].values(), *groups["din"].values()], dtype)


@each_dtype
def test_every_option(call, dtype, device):
    inputs = call.inputs(device, dtype, length=35)
    seeds = seeds_for(call(*inputs))
    assert_near(results(call, inputs, seeds), call.expected(inputs, seeds), dtype)


def split(t):
    return torch.cat([t[..., :1], t, t], -1).split([1, t.shape[-1], t.shape[-1]], -1)[1]


def permuted(t):
    return t.transpose(0, -2).contiguous().transpose(0, -2) if t.ndim > 2 else t


def transposed(t):
    return t.transpose(0, -1).contiguous().transpose(0, -1)


@pytest.mark.parametrize("view", [split, permuted, transposed])
def test_strided_views(call, view, device):
    inputs = [view(t.detach()).requires_grad_(t.requires_grad) for t in call.inputs(device)]
    seeds = [view(seed) if seed.ndim else seed for seed in seeds_for(call(*inputs))]
    assert_near(results(call, inputs, seeds), call.expected(inputs, seeds), torch.float32)


def test_the_gradient_of_a_sum_of_one_output(call, device):
    inputs = call.inputs(device)
    for used, output in enumerate(outputs := call(*inputs)):
        variables = [t for t in inputs if t.requires_grad]
        found = torch.autograd.grad(output.sum(), variables, retain_graph=True)
        seeds = [torch.full_like(y, index == used) for index, y in enumerate(outputs)]
        expected = call.expected(inputs, seeds)[len(outputs) :]
        if call.sums_to_one:
            # The gradient is 0, so its error is taken against the terms that cancel.
            assert found[0].norm() <= TOLERANCES[torch.float32] * output.norm()
        else:
            assert_near(found, expected, torch.float32)


def test_frozen_inputs(call, device):
    inputs = call.inputs(device)
    outputs = call(*inputs)
    seeds, variables = seeds_for(outputs), [t for t in inputs if t.requires_grad]
    for trained, expected in zip(variables, call.expected(inputs, seeds)[len(outputs) :]):
        frozen = [t if t is trained else t.detach() for t in inputs]
        assert_near(results(call, frozen, seeds)[len(outputs) :], [expected], torch.float32)


def test_inputs_and_incoming_gradients_are_left_alone(call, device):
    inputs = call.inputs(device, torch.bfloat16)
    seeds = seeds_for(call(*inputs))
    before = [t.clone() for t in inputs + seeds]
    results(call, inputs, seeds)
    assert_same_bits(inputs + seeds, before)


@pytest.mark.parametrize("name", ["cross_entropy", "pack_sequence", "gru-packed", "experts"])
def test_indices_may_be_uint32(name, device):
    call = CALLS[name]
    inputs = call.inputs(device)
    unsigned = [t if t.is_floating_point() else t.to(torch.uint32) for t in inputs]
    assert_same_bits(results(call, unsigned), results(call, inputs))


def test_eps_none_is_that_of_float32(device):
    x = torch.full((2, 8), 2.0**-12, dtype=torch.bfloat16, device=device)
    expected = reference.rmsnorm(x.cpu().double(), 2.0**-23)["y"]
    assert_near([functional.rmsnorm(x, None)], [expected], torch.bfloat16)


def test_a_float32_residual_stays_so(device):
    x = torch.randn(5, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    residual, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 64), (64,)))
    found = results(lambda *tensors: functional.fused_residual_add_rmsnorm(*tensors, 1e-5), [x, residual, weight])
    assert [t.dtype for t in found] == [torch.bfloat16, torch.float32, torch.bfloat16, torch.float32, torch.float32]
    assert_near([found[1]], [x.float() + residual], torch.float32)
    assert_near([found[2]], [found[3]], torch.bfloat16)


def test_rope_takes_the_callers_frequencies(device):
    x, positions = torch.randn(5, 2, 12, device=device), torch.arange(5, device=device)
    found = functional.rope(x, positions, frequencies=4.0 ** -torch.arange(4.0, device=device))
    assert_near([found], [reference.rope(x.cpu().double(), positions.cpu(), 256.0, 8)["y"]], torch.float32)


def test_no_rows(device):
    x, weight = torch.empty(0, 8, device=device, requires_grad=True), torch.ones(5, 8, device=device).requires_grad_()
    labels = torch.empty(0, dtype=torch.int64, device=device)
    loss = functional.fused_linear_cross_entropy(functional.rmsnorm(x, weight[0]), weight, labels)
    loss.backward()
    assert loss == 0 and x.grad.shape == (0, 8) and not weight.grad.any()


@pytest.mark.parametrize("trained", [0, 1])
def test_the_fused_loss_keeps_no_gradient_of_a_frozen_input(device, trained):
    inputs = [torch.randn(rows, 8, device=device, requires_grad=True) for rows in (16, 64)]
    labels = torch.arange(16, device=device)
    expected = torch.autograd.grad(functional.fused_linear_cross_entropy(*inputs, labels), inputs)
    inputs[1 - trained].requires_grad_(False)
    loss = functional.fused_linear_cross_entropy(*inputs, labels)
    assert loss.grad_fn.saved_tensors[-1].numel() == inputs[trained].numel() + 1
    assert torch.equal(torch.autograd.grad(loss, inputs[trained])[0], expected[trained])


def test_a_float32_state_carries_a_sequence_across_calls(device):
    q, k, v = (torch.randn(1, 40, 2, 16, device=device).bfloat16() / 2 for _ in range(3))
    weight, forget = torch.randn(2, 16, 16, device=device) / 8, torch.rand(1, 40, 2, device=device)

    def run(part, state):
        tokens = q[:, part], k[:, part], v[:, part]
        return layers.m2rnn(*tokens, weight, forget[:, part], state, state_dtype=torch.float32)

    (first, middle), (whole, final) = run(slice(25), None), run(slice(None), None)
    second, state = run(slice(25, None), middle)
    assert state.dtype == torch.float32
    assert_same_bits((torch.cat([first, second], 1), state), (whole, final))
