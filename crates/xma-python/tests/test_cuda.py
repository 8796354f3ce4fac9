import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from calls import assert_same_bits, results, seeds_for

import xma_rs
from xma_rs import _libraries, functional

pytestmark = pytest.mark.cuda

# About 50 ms: long enough for the host to queue what follows.
SPIN_CYCLES = 100_000_000


def assign(targets, sources):
    with torch.no_grad():
        for target, source in zip(targets, sources):
            target.copy_(source)


def test_graphs(call):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        inputs = call.inputs("cuda", torch.bfloat16, length=35)
        seeds = seeds_for(call(*inputs))
        results(call, inputs, seeds)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        captured = results(call, inputs, seeds)
    for _ in range(2):
        fresh = call.inputs("cuda", torch.bfloat16, length=35)
        assign(inputs, fresh)
        # Takes any memory that the graph uses but does not own.
        litter = [torch.full((2**size,), torch.nan, device="cuda") for size in range(4, 22)]
        graph.replay()
        assert_same_bits(captured, results(call, fresh, seeds))
        assert all(t.isnan().all() for t in litter)


def test_work_goes_to_the_current_stream(call):
    final = call.inputs("cuda", torch.bfloat16)
    seeds = seeds_for(call(*final))
    expected = results(call, final, seeds)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Any other stream would see these, since the right values arrive only after the spin.
        inputs = [torch.zeros_like(t).requires_grad_(t.requires_grad) for t in final]
        torch.cuda._sleep(SPIN_CYCLES)
        assign(inputs, final)
        found = results(call, inputs, seeds)
    torch.cuda.synchronize()
    assert_same_bits(found, expected)


def test_no_op_waits_for_the_device(call):
    inputs = call.inputs("cuda", torch.bfloat16)
    seeds = seeds_for(call(*inputs))
    results(call, inputs, seeds)
    torch.cuda.synchronize()
    torch.cuda._sleep(10 * SPIN_CYCLES)
    (spun := torch.cuda.Event()).record()
    results(call, inputs, seeds)
    assert not spun.query()


def test_a_bad_label_raises_at_a_later_call():
    x, labels = torch.randn(2, 8, device="cuda"), torch.tensor([1, 8], device="cuda")
    loss = functional.cross_entropy(x, labels)
    assert loss.isnan()
    with pytest.raises(RuntimeError, match="cross_entropy: `labels` held a value out of range"):
        functional.rmsnorm(x, None)
    xma_rs.check()


def test_a_bad_label_in_a_replayed_graph_raises():
    x, labels = torch.randn(2, 8, device="cuda"), torch.tensor([1, 2], device="cuda")
    functional.cross_entropy(x, labels)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        functional.cross_entropy(x, labels)
    labels.fill_(8)
    graph.replay()
    with pytest.raises(RuntimeError, match="`labels` held a value out of range"):
        xma_rs.check()


def test_views_are_not_copied():
    gate, up = torch.randn(64, 32, 1024, device="cuda").permute(1, 0, 2).split(512, -1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = functional.swiglu(gate, up)
    assert torch.cuda.max_memory_allocated() - before < 1.5 * y.nbytes


def test_a_tensor_on_another_device_is_refused():
    x = torch.randn(2, 8, device="cuda")
    with pytest.raises(ValueError, match="rmsnorm: `weight` has device cpu; expected cuda:0"):
        functional.rmsnorm(x, torch.ones(8))
    with pytest.raises(ValueError, match="swiglu: `up` has device cuda:0; expected cpu"):
        functional.swiglu(x.cpu(), x)


def test_pytorchs_own_libraries_are_found():
    names = " ".join(path.name for folder in _libraries.library_directories() for path in folder.iterdir())
    assert "nvrtc" in names and "cublasLt" in names


def test_a_new_length_compiles_nothing(tmp_path):
    script = """
import os, pathlib, torch
from calls import CALLS, results
for length in 40, 1, 7, 33, 64, 1000, 4099:
    for call in CALLS.values():
        results(call, call.inputs("cuda", torch.bfloat16, length))
    print(sum(path.is_file() for path in pathlib.Path(os.environ["XMA_CACHE_DIR"]).rglob("*")))
"""
    paths = os.pathsep.join([str(Path(__file__).parent), *map(os.path.abspath, sys.path)])
    environment = os.environ | {"XMA_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    counts = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split()
    assert int(counts[0]) > 0 and counts == counts[:1] * 7
