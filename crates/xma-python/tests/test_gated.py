"""The gated recurrences' steps. calls.py has the scans themselves."""

import gated_reference
import pytest
import torch
from calls import OurOps

from xma_rs import layers

CLOSE = dict(rtol=1e-4, atol=1e-4)


def tokens(device, batch=2, length=5):
    q, k = torch.randn(2, batch, length, 2, 8, device=device) / 3
    v = torch.randn(batch, length, 4, 6, device=device)
    return q, k, v, -torch.rand(batch, length, 4, device=device), torch.rand(batch, length, 4, device=device)


def test_steps_go_on_from_a_scan(device):
    inputs = tokens(device)
    expected, final = gated_reference.gated_scan(*inputs, normalize_qk=True)
    states, slots = torch.full((5, 4, 8, 6), torch.nan, device=device), torch.tensor([3, 0], device=device)
    states[slots] = layers.gated_scan(*(t[:, :2] for t in inputs), normalize_qk=True, output_state=True)[1]
    with OurOps() as ours:
        steps = [
            layers.gated_step(*(t[:, run] for t in inputs), states, slots, normalize_qk=True) for run in ([2], [3, 4])
        ]
    torch.testing.assert_close(torch.cat(steps, 1), expected[:, 2:], **CLOSE)
    torch.testing.assert_close(states[slots], final, **CLOSE)
    assert states[[1, 2, 4]].isnan().all()
    states.nan_to_num_()
    ours.check(with_gradients=False)


def test_mamba2_with_a_gate_whole_and_by_steps(device):
    c, b, x, dt, _ = tokens(device)
    a, d, z = -torch.rand(4, device=device), torch.randn(4, 6, device=device), torch.randn_like(x)
    options = dict(dt_softplus=True, dt_limit=(0.4, 0.6))
    expected, final = gated_reference.mamba2(x, dt, a, b, c, d, z, **options)
    torch.testing.assert_close(layers.mamba2(x, dt, a, b, c, d, z, **options)[0], expected, **CLOSE)
    states, slots = torch.full((2, 4, 6, 8), torch.nan, device=device), torch.arange(2, device=device)
    y = layers.mamba2_step(x, dt, a, b, c, states, slots, d, z, is_new=torch.ones_like(slots), **options)
    torch.testing.assert_close((y, states), (expected, final), **CLOSE)


@pytest.mark.cuda
def test_a_graph_of_a_step_reads_its_slots_when_replayed():
    inputs, states = tokens("cuda", length=1), torch.randn(4, 4, 8, 6, device="cuda")
    slots, graph = torch.tensor([-1, -1], device="cuda"), torch.cuda.CUDAGraph()
    expected, final = gated_reference.gated_scan(*inputs, states[[2, 1]])
    layers.gated_step(*inputs, states, slots)
    with torch.cuda.graph(graph):
        y = layers.gated_step(*inputs, states, slots)
    slots.copy_(torch.tensor([2, 1]))
    graph.replay()
    torch.testing.assert_close((y, states[[2, 1]]), (expected, final), **CLOSE)


def test_a_slot_named_twice_is_an_error_on_the_cpu():
    with pytest.raises(RuntimeError, match="slots"):
        layers.gated_step(*tokens("cpu"), torch.zeros(2, 4, 8, 6), torch.tensor([1, 1]))


def test_a_step_refuses_gradients():
    q, *rest = tokens("cpu")
    with pytest.raises(RuntimeError, match="gated_step: there is no backward pass"):
        layers.gated_step(q.clone().requires_grad_(), *rest, torch.zeros(2, 4, 8, 6), torch.arange(2))


@pytest.mark.cuda
def test_a_long_scan_with_one_shared_key_gives_the_same_bits_each_time():
    """Most of its keys come from the L2 cache, and so overtake those that come from memory."""
    like = dict(device="cuda", dtype=torch.bfloat16, requires_grad=True)
    x, dt = torch.randn(1, 32768, 48, 64, **like), torch.rand(1, 32768, 48, **like)
    b, c = (torch.randn(1, 32768, 1, 128, **like) for _ in "bc")
    a, dy = -torch.rand(48, device="cuda") / 100, torch.randn_like(x)

    def results():
        y = layers.mamba2(x, dt, a, b, c)[0]
        return y, *torch.autograd.grad(y, (x, dt, b, c), dy)

    first = results()
    for _ in range(20):
        assert all(map(torch.equal, results(), first))


@pytest.mark.cuda
def test_a_compiled_delta_rule_takes_lengths_with_and_without_segments():
    """What forward saves for backward is empty for a short sequence, and grows with a long one."""

    def scan(*inputs):
        return layers.gated_scan(*inputs, normalize_qk=True)[0]

    compiled = torch.compile(scan, dynamic=True, fullgraph=True, backend="aot_eager")
    for length in 70, 2100, 3000:
        inputs = [t.bfloat16().requires_grad_() for t in tokens("cuda", length=length)]
        ours, expected = (torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (compiled, scan))
        assert all(map(torch.equal, ours, expected))
