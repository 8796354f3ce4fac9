"""The gated recurrences' steps and fla's calls. calls.py has the scans themselves."""

import gated_reference
import pytest
import torch
from calls import OurOps
from torch.nn.functional import softplus

from xma_rs import layers
from xma_rs.compat import fla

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


@pytest.mark.parametrize("form", ["chunk", "fused_recurrent"])
def test_flas_calls(form, device):
    q, k, v, g, beta = tokens(device)
    state, by_channel = torch.randn(2, 4, 8, 6, device=device), -torch.rand(2, 5, 4, 8, device=device)
    a_log, bias = torch.randn(4, device=device), torch.randn(32, device=device)
    fused = dict(use_gate_in_kernel=True, A_log=a_log, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True)
    made = -a_log.exp()[:, None] * softplus(by_channel + bias.view(4, 8)), 2 * beta.sigmoid()
    calls = [
        ("gated_delta_rule", [g], dict(beta=beta), (g, beta)),
        ("kda", [by_channel, beta], dict(dt_bias=bias, **fused), made),
        ("gla", [by_channel], {}, (by_channel, None)),
        ("simple_gla", [], dict(g_gamma=g[0, 0]), (g[0, 0].expand_as(g), None)),
    ]
    for name, first, keywords, gates in calls:
        expected, final = gated_reference.gated_scan(q, k, v, *gates, state, 0.5)
        function = getattr(fla, f"{form}_{name}")
        states = dict(initial_state=state.mT, output_final_state=True, state_v_first=True)
        found = function(q, k, v, *first, scale=0.5, **states, **keywords)
        torch.testing.assert_close(found, (expected, final.mT), **CLOSE)
        assert function(q, k, v, *first, **keywords)[1] is None


@pytest.mark.parametrize("keyword", ["lower_bound", "return_intermediate_states", "head_first", "cp_context"])
def test_what_fla_has_and_we_lack_is_refused_by_name(keyword):
    with pytest.raises(NotImplementedError, match=f"chunk_kda: `{keyword}`"):
        fla.chunk_kda(*tokens("cpu"), **{keyword: -5.0})


def test_keywords_that_a_function_lacks_are_refused():
    q, k, v, g, beta = tokens("cpu")
    with pytest.raises(TypeError, match="no argument `initial_states`"):
        fla.fused_recurrent_gated_delta_rule(q, k, v, g, beta=beta, initial_states=None)
    with pytest.raises(TypeError, match="no argument `beta`"):
        fla.chunk_simple_gla(q, k, v, g, beta=beta)
    with pytest.raises(TypeError, match="`g` is missing"):
        fla.chunk_gla(q, k, v)
