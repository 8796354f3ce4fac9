import sys
import threading
import time

import pytest
import torch
from calls import CALLS, assert_near, assert_same_bits, gradients, results
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from xma_rs import _native, _queues, functional, layers


class OurOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "xma_rs":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def test_opcheck(call, device):
    with OurOps() as recorded:
        results(call, call.inputs(device, length=35))
    assert [op.name().endswith("_backward") for op, _ in recorded.calls] == [False, True]
    for is_forward, (op, args) in zip([True, False], recorded.calls):
        args = [
            t.detach().requires_grad_(is_forward and t.is_floating_point()) if torch.is_tensor(t) else t for t in args
        ]
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_compile_with_one_graph_for_every_length(call, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: call(*inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    for length in 37, 43, 70:
        inputs = call.inputs(device, length=length)
        with torch.compiler.set_stance("default" if length == 37 else "fail_on_recompile"):
            assert_same_bits(results(compiled, inputs), results(call, inputs))


def test_inductor(device):
    mixer = layers.M2RNN(32, 16, 16, 32, 1, 1, 2, 2, 2, False, 1.0, forget_sigmoid=True).to(device)
    x, table = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 35, 32), (50, 16)))
    labels = torch.randint(16, (2, 35), device=device)

    def model(x, table, *_):
        normed, residual = functional.fused_residual_add_rmsnorm(mixer(functional.rmsnorm(x, None))[0], x, None, None)
        hidden = functional.swiglu(*normed.chunk(2, -1)) + functional.swiglu_packed(
            residual.permute(1, 0, 2)
        ).transpose(0, 1)
        return functional.fused_linear_cross_entropy(hidden, table, labels), functional.cross_entropy(hidden, labels)

    torch.compiler.reset()
    inputs = [x, table, *mixer.parameters()]
    assert_near(results(torch.compile(model, fullgraph=True), inputs), results(model, inputs), torch.float32)


def test_autocast(call, device):
    """Ops with a matrix product run in autocast's dtype. The others keep their inputs'."""
    inputs = call.inputs(device)
    with OurOps() as recorded, torch.autocast(device, torch.bfloat16):
        outputs = call(*inputs)
    ((op, args),) = recorded.calls
    has_product = op.name() in ("xma_rs::m2rnn", "xma_rs::fused_linear_cross_entropy")
    assert args[0].dtype == (torch.bfloat16 if has_product else torch.float32)
    found = outputs + gradients(outputs, inputs)
    assert all(gradient.dtype == torch.float32 for gradient in found[len(outputs) :])
    assert_near(found, results(call, inputs), args[0].dtype)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(call, mode, device):
    inputs = call.inputs(device)
    with mode():
        outputs = call(*inputs)
    assert not any(y.requires_grad for y in outputs)
    assert_near(outputs, call(*inputs), torch.float32)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(call, use_reentrant, device):
    inputs = call.inputs(device)
    variables = [t for t in inputs if t.requires_grad]
    sum(y.sum() for y in checkpoint(call, *inputs, use_reentrant=use_reentrant)).backward()
    expected = torch.autograd.grad(sum(y.sum() for y in call(*inputs)), variables)
    assert_same_bits([t.grad for t in variables], list(expected))


def test_a_second_backward(call, device):
    inputs = call.inputs(device)
    outputs = call(*inputs)
    first = [t.clone() for t in gradients(outputs, inputs, retain_graph=True)]
    assert_same_bits(list(gradients(outputs, inputs)), first)


def test_gradients_of_gradients_are_refused(call, device):
    inputs = call.inputs(device)
    gradient = gradients(call(*inputs), inputs, create_graph=True)[0]
    with pytest.raises(RuntimeError, match="gradients of gradients are not supported"):
        gradient.sum().backward()


def test_the_dispatcher_gives_what_a_direct_call_does(call, device):
    inputs = call.inputs(device)
    with OurOps():
        dispatched = results(call, inputs)
    assert_same_bits(dispatched, results(call, inputs))


def test_tensors_that_are_not_what_their_memory_holds():
    x = torch.randn(4, 8)
    assert_same_bits(functional.swiglu(x._neg_view(), x), functional.swiglu(-x, x))
    # The gradient of `sgn` is a zero tensor with no memory.
    (gradient,) = torch.autograd.grad(functional.rmsnorm(x.requires_grad_(), None).sgn().sum(), x)
    assert not gradient.any()


def test_vmap_and_the_profiler_see_the_op():
    x = torch.randn(3, 4, 8)
    assert_same_bits(torch.vmap(functional.swiglu)(x, x), functional.swiglu(x, x))
    with torch.autograd.profiler.profile() as profile:
        functional.swiglu(x, x)
    assert "xma_rs::swiglu" in [event.name for event in profile.function_events]


def test_forward_mode_is_refused(call):
    first, *rest = (t.detach() for t in call.inputs("cpu"))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        call(forward_ad.make_dual(first, torch.ones_like(first)), *rest)


def test_meta_tensors(call):
    shapes = [[(y.shape, y.dtype) for y in call(*call.inputs(device))] for device in ("meta", "cpu")]
    assert shapes[0] == shapes[1]


def test_views_are_borrowed_and_scratch_is_pytorchs(monkeypatch):
    requests = []

    def allocate(size):
        requests.append(size)
        return torch.empty(size, dtype=torch.uint8)

    monkeypatch.setattr(_queues._this_thread, "queue", _native.Queue("cpu", 0, 0, allocate))
    gate, up = torch.randn(4, 6, 64).permute(1, 0, 2).split(32, -1)
    functional.swiglu(gate, up)
    assert requests == []
    functional.swiglu(gate.mT, up.mT)
    assert requests == [gate.numel() * 4] * 2


def test_the_gil_is_released_for_cpu_work():
    x, ticks, done = torch.randn(1024, 4096), [], threading.Event()
    y = torch.empty_like(x)

    def tick():
        while not done.is_set():
            ticks.append(time.sleep(1e-4))

    # With so long an interval, the other thread runs only when this one gives the GIL up.
    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    _queues.launch(_native.swiglu, x, x, y, "gelu")
    sys.setswitchinterval(100)
    try:
        thread.start()
        before = len(ticks)
        for _ in range(50):
            _queues.launch(_native.swiglu, x, x, y, "gelu")
        assert len(ticks) > before
    finally:
        done.set()
        sys.setswitchinterval(interval)
        thread.join()


def test_another_thread(device):
    call, found = CALLS["fused_linear_cross_entropy"], []
    inputs = call.inputs(device)
    thread = threading.Thread(target=lambda: found.extend(results(call, inputs)))
    thread.start()
    thread.join()
    assert_same_bits(tuple(found), results(call, inputs))
