import gc
import sys
import threading
import time
import weakref

import pytest
import torch
from calls import CALLS, OurOps, assert_near, assert_same_bits, gradients, results, seeds_for
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from xma_rs import _native, functional, layers


def test_opcheck(call, device):
    inputs = call.inputs(device, length=35)
    with OurOps() as forward:
        outputs = call(*inputs)
    with OurOps() as backward:
        gradients(outputs, inputs)
    forward.check(with_gradients=True)
    backward.check(with_gradients=False)


def test_compile_with_one_graph_for_every_length(call, device):
    torch.compiler.reset()
    compiled = torch.compile(lambda *inputs: call(*inputs), fullgraph=True, dynamic=True, backend="aot_eager")
    for length in 37, 43, 70:
        inputs = call.inputs(device, length=length)
        with torch.compiler.set_stance("default" if length == 37 else "fail_on_recompile"):
            assert_same_bits(results(compiled, inputs), results(call, inputs))


def test_inductor(device):
    mixer = layers.M2RNN(32, 16, 16, 32, 1, 1, 2, 2, 2, False, 1.0, forget_sigmoid=True).to(device)
    experts = layers.MoE(4, 2, 32, 16, "swiglu", True, True, 0.2).to(device)
    others = [
        layers.GRU(32, 16, 32, 2, 1, 1, 2, 2, 1, True, None, 3),
        layers.LinearAttention(32, 16, 16, 32, 1, 2, 2, False),
    ]
    others = torch.nn.ModuleList(others).to(device)
    x, table = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 35, 32), (50, 16)))
    labels = torch.randint(16, (2, 35), device=device)

    def model(x, table, *_):
        x = x + experts(x)[0] + sum(other(x)[0] for other in others)
        normed, residual = functional.fused_residual_add_rmsnorm(mixer(functional.rmsnorm(x, None))[0], x, None, None)
        hidden = functional.swiglu(*normed.chunk(2, -1)) + functional.swiglu_packed(
            residual.permute(1, 0, 2)
        ).transpose(0, 1)
        return functional.fused_linear_cross_entropy(hidden, table, labels), functional.cross_entropy(hidden, labels)

    torch.compiler.reset()
    inputs = [x, table, *mixer.parameters(), *experts.parameters(), *others.parameters()]
    assert_near(results(torch.compile(model, fullgraph=True), inputs), results(model, inputs), torch.float32)


def test_autocast(call, device):
    """Ops with a matrix product run in autocast's dtype. The others keep their inputs'."""
    inputs = call.inputs(device)
    with OurOps() as recorded, torch.autocast(device, torch.bfloat16):
        outputs = call(*inputs)
    dtype = torch.bfloat16 if call.follows_autocast else torch.float32
    assert {args[0].dtype for _, args in recorded.calls if args[0].is_floating_point()} == {dtype}
    found = outputs + gradients(outputs, inputs)
    assert all(gradient.dtype == torch.float32 for gradient in found[len(outputs) :])
    assert_near(found, results(call, inputs), dtype)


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


def test_a_call_holds_nothing_once_its_outputs_are_gone(call, device):
    inputs = [t.clone() for t in call.inputs(device)]
    gc.disable()
    try:
        outputs = call(*inputs)
        gradients(outputs, inputs, retain_graph=True)
        storages = [weakref.ref(t.untyped_storage()) for t in (*inputs, *outputs)]
        del inputs, outputs
        assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


def test_outputs_are_as_pytorch_makes_them(device):
    for shape in (2, 0, 3), (2, 1, 3):
        x = torch.randn(shape, device=device)
        y = functional.swiglu(x, x)
        assert (y.stride(), y.device) == (x.stride(), x.device)
        assert y.untyped_storage().resizable()
    with torch.inference_mode():
        assert functional.swiglu(x, x).is_inference()


def test_gradients_of_gradients_are_right_or_refused(call, device):
    inputs = call.inputs(device)
    outputs = call(*inputs)
    seeds = [seed.requires_grad_() for seed in seeds_for(outputs)]
    gradient = gradients(outputs, inputs, seeds, create_graph=True)[0]
    if call.is_its_own_backward:
        return assert_same_bits(gradients([gradient], seeds, [inputs[0]]), outputs)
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
    # That of a part of a concatenation is a view of one, whose address is not null.
    (gradient,) = torch.autograd.grad(torch.cat([x.detach(), functional.rmsnorm(x, None)]).sgn().sum(), x)
    assert not gradient.any()


def test_vmap_and_the_profiler_see_the_op():
    x = torch.randn(3, 4, 8)
    assert_same_bits(torch.vmap(functional.swiglu)(x, x), functional.swiglu(x, x))
    with torch.autograd.profiler.profile() as profile:
        functional.swiglu(x, x)
    assert "xma_rs::swiglu" in [event.name for event in profile.function_events]


def _as_function(call, inputs):
    """The call as a function of its variables alone, and those without their history."""
    places = [place for place, t in enumerate(inputs) if t.requires_grad]

    def function(*variables):
        given = dict(zip(places, variables))
        return tuple(call(*(given.get(place, t) for place, t in enumerate(inputs))))

    return function, [inputs[place].detach() for place in places]


def test_torch_func_gives_autograds_gradients(call, device):
    inputs = call.inputs(device)
    outputs = call(*inputs)
    seeds = seeds_for(outputs)
    expected = gradients(outputs, inputs, seeds)
    function, variables = _as_function(call, inputs)

    def loss(*variables):
        return sum((y * seed).sum() for y, seed in zip(function(*variables), seeds))

    assert_same_bits(torch.func.grad(loss, tuple(range(len(variables))))(*variables), expected)
    assert_same_bits(torch.func.vjp(function, *variables)[1](tuple(seeds)), expected)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_under_vmap(call):
    function, (first, *rest) = _as_function(call, call.inputs("cpu"))
    batch = torch.stack([first, first / 2])

    def loss(first):
        return sum(y.square().sum() for y in function(first, *rest))

    expected = torch.stack([torch.func.grad(loss)(entry) for entry in batch])
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(batch), expected)
    torch.testing.assert_close(torch.func.grad(lambda batch: torch.vmap(loss)(batch).sum())(batch), expected)


def test_torch_func_under_compile():
    x = torch.randn(3, 8)
    gradient = torch.func.grad(lambda x: functional.rmsnorm(x, None)[:, 0].sum())
    torch.compiler.reset()
    assert_same_bits(torch.compile(gradient, fullgraph=True, backend="aot_eager")(x), gradient(x))


def test_forward_mode_is_refused(call):
    first, *rest = (t.detach() for t in call.inputs("cpu"))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        call(forward_ad.make_dual(first, torch.ones_like(first)), *rest)


def test_meta_tensors(call):
    shapes = [[(y.shape, y.dtype) for y in call(*call.inputs(device))] for device in ("meta", "cpu")]
    assert shapes[0] == shapes[1]


def test_views_are_borrowed_and_scratch_is_pytorchs():
    def scratch(*inputs):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            functional.swiglu(*inputs)
        return [event.concrete_inputs[0] for event in profile.function_events if event.name == "aten::empty"]

    gate, up = torch.randn(4, 6, 64).permute(1, 0, 2).split(32, -1)
    assert scratch(gate, up) == []
    assert scratch(gate.mT, up.mT) == [[gate.numel() * 4]] * 2


def test_the_gil_is_released_for_cpu_work():
    x, ticks, done = torch.randn(1024, 4096), [], threading.Event()
    swiglu, _ = _native.passes("swiglu")

    def tick():
        while not done.is_set():
            ticks.append(time.sleep(1e-4))

    # With so long an interval, the other thread runs only when this one gives the GIL up.
    interval, thread = sys.getswitchinterval(), threading.Thread(target=tick)
    swiglu.run((x, x, "gelu", 1, None))
    sys.setswitchinterval(100)
    try:
        thread.start()
        before = len(ticks)
        for _ in range(50):
            swiglu.run((x, x, "gelu", 1, None))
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


def test_swiglu_mlp_makes_both_first_gradients_in_one_buffer(device):
    """Neighbours in memory go through one matrix product."""
    call = CALLS["swiglu_mlp"]
    inputs = call.inputs(device)
    _, dw1, _, dw2, *_ = gradients(call(*inputs), inputs)
    assert dw2.data_ptr() == dw1.data_ptr() + dw1.nbytes
