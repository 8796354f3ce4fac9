"""The ops that autograd does not follow: counting, the one-pass loss, SGD, and packing what is not a float."""

import itertools

import pytest
import torch
from calls import CALLS, LOSS_OPTIONS, TOLERANCES, OurOps, assert_near, assert_same_bits
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from xma_rs import functional, optimizers


def descend(x, labels):
    weights, buffers = [x.clone(), x[0].clone()], [torch.ones_like(x), torch.ones_like(x[0])]
    optimizers.sgd(weights, [x * 2, x[1]], buffers, 0.125, 0.25, 0.5, 0.0, True, False, 2)
    return *weights, *buffers


USES = {
    "continuous_count": lambda x, labels: (functional.continuous_count(labels, 50).long(),),
    "one_pass": functional.cross_entropy_and_gradient,
    "in_place": lambda x, labels: functional.cross_entropy_and_gradient(x * 2, labels, in_place=True),
    "sgd": descend,
}
each_use = pytest.mark.parametrize("use", USES.values(), ids=USES)


def logits_and_labels(device, dtype=torch.float32, length=9):
    return [t.detach() for t in CALLS["cross_entropy"].inputs(device, dtype, length)]


@each_use
def test_opcheck(use, device):
    with OurOps() as recorded:
        use(*logits_and_labels(device))
    recorded.check(with_gradients=False)


@each_use
def test_compile(use, device):
    torch.compiler.reset()
    compiled, inputs = torch.compile(use, fullgraph=True, backend="aot_eager"), logits_and_labels(device)
    assert_same_bits(compiled(*inputs), use(*inputs))


@pytest.mark.cuda
@each_use
def test_graphs(use):
    inputs, graph = logits_and_labels("cuda"), torch.cuda.CUDAGraph()
    use(*inputs)
    with torch.cuda.graph(graph):
        captured = use(*inputs)
    for _ in range(2):
        fresh = logits_and_labels("cuda")
        torch._foreach_copy_(inputs, fresh)
        graph.replay()
        assert_same_bits(captured, use(*fresh))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_the_one_pass_loss(dtype, in_place, device):
    call = CALLS["cross_entropy"]
    x, labels = inputs = call.inputs(device, dtype)
    expected, before = call.expected(inputs, [torch.tensor(8.0)]), x.detach().clone()
    options = dict(gradient_scale=8.0, in_place=in_place, **LOSS_OPTIONS)
    loss, gradient = functional.cross_entropy_and_gradient(x, labels, "mean", 0.75, **options)
    assert_near([loss, gradient], expected, dtype)
    assert_same_bits(x.detach(), gradient if in_place else before)


@pytest.mark.parametrize("op", ["loss", "sgd"])
def test_autograd_sees_what_was_overwritten(op, device):
    x, labels = CALLS["cross_entropy"].inputs(device)
    y = x.exp()
    if op == "loss":
        functional.cross_entropy_and_gradient(y, labels, in_place=True)
    else:
        optimizers.sgd([y], [x], [None], 0.1, 0.0, 0.0, 0.0, False, False, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", [torch.uint32, torch.int32, torch.int64], ids=str)
def test_counts(dtype, device):
    x = torch.tensor([[2, -1, 0], [2, 3, 2]], device=device)
    counts = functional.continuous_count(x, 3, **({} if dtype == torch.uint32 else {"output_dtype": dtype}))
    assert (counts.dtype, counts.tolist()) == (dtype, [1, 0, 3])


def test_packing_any_dtype(device):
    dtypes = torch.bool, torch.int8, torch.int16, torch.int64, torch.float64, torch.complex64, torch.complex128
    padded = [torch.tensor([[0, 1], [2, 3]], device=device).to(dtype) for dtype in dtypes]
    padded[-1] = (padded[-1] * 1j).conj()
    offsets = torch.tensor([0, 1, 3], device=device)
    packed = functional.pack_sequence(padded, offsets, 3)
    assert_same_bits(packed, [x.flatten()[1:].resolve_conj() for x in padded])
    assert_same_bits(functional.unpack_sequence(packed, offsets, 2, 2), [x.resolve_conj() for x in padded])


@pytest.mark.parametrize(
    ("momentum", "dampening", "nesterov", "maximize", "lazy"),
    [(0.0, 0.0, False, False, False), (0.9, 0.25, False, True, False), (0.9, 0.0, True, False, True)],
)
def test_sgd_follows_pytorchs(momentum, dampening, nesterov, maximize, lazy, device):
    ours = {name: torch.randn(shape, device=device) for name, shape in dict(a=(7, 5), b=(33,), idle=(2,)).items()}
    ours["a"] = ours["a"].T
    theirs = [weight.clone() for weight in ours.values()]
    settings = dict(lr=0.1, momentum=momentum, dampening=dampening, weight_decay=0.01, nesterov=nesterov)
    group = optimizers.SGDParamsGroup(ours, **settings, maximize=maximize, _lazy_init=lazy)
    both = optimizers.SGD([group]), torch.optim.SGD(theirs, **settings, maximize=maximize, foreach=False)
    for _ in range(3):
        for mine, other in itertools.islice(zip(ours.values(), theirs), 2):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in both:
            optimizer.step()
    assert_near(list(ours.values()), theirs, torch.float32)
    assert group.step == 3 and len(group.momentum_buffers) == (0 if not momentum else 2 if lazy else 3)


def test_sgd_updates_this_processs_shard():
    """One process plays the first of two. Nothing is sent."""
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh, local = init_device_mesh("cpu", (2,)), torch.ones(3, 4)
        weight = torch.nn.Parameter(DTensor.from_local(local, mesh, [Shard(0)]))
        weight.grad = DTensor.from_local(local * 2, mesh, [Shard(0)])
        optimizer = optimizers.SGD([optimizers.SGDParamsGroup({"weight": weight}, 0.25, 0.5, 0.0, 0.0, False, False)])
        optimizer.step()
        optimizer.step()
        assert_same_bits(weight.detach().to_local(), torch.full((3, 4), 1 - 0.25 * 2 - 0.25 * 3))
        with pytest.raises(ValueError, match="placements"):
            optimizers.sgd([weight], [local], [None], 0.1, 0.0, 0.0, 0.0, False, False, 1)
    finally:
        torch.distributed.destroy_process_group()
