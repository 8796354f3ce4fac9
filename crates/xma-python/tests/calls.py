"""One call of each op, with every option set, beside its definition in spec/reference.py."""

from collections.abc import Callable
from dataclasses import dataclass

import reference
import torch

from xma_rs import functional, layers

TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
LOSS_OPTIONS = dict(ignore_index=3, label_smoothing=0.125, z_loss=0.03125, softcap=4.0)


@dataclass
class Call:
    draw: Callable  # length -> tensors in f32 on the CPU
    function: Callable
    reference: Callable

    def inputs(self, device, dtype=torch.float32, length=9):
        drawn = self.draw(length)
        return [t.to(device, dtype).requires_grad_() if t.is_floating_point() else t.to(device) for t in drawn]

    def __call__(self, *inputs):
        outputs = self.function(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def expected(self, inputs, seeds):
        """Outputs and gradients in f64."""
        wide = [t.detach().cpu().double().requires_grad_() if t.is_floating_point() else t.cpu() for t in inputs]
        outputs = tuple(self.reference(*wide).values())
        return outputs + gradients(outputs, wide, [seed.cpu().double() for seed in seeds])


def seeds_for(outputs):
    generator = torch.Generator().manual_seed(1)
    return [(torch.rand(y.shape, generator=generator) * 3 - 1).to(y) for y in outputs]


def gradients(outputs, inputs, seeds=None, **options):
    seeds = seeds_for(outputs) if seeds is None else seeds
    return torch.autograd.grad(outputs, [t for t in inputs if t.requires_grad], seeds, **options)


def results(function, inputs, seeds=None):
    outputs = tuple(function(*inputs))
    return outputs + gradients(outputs, inputs, seeds)


def assert_near(found, expected, dtype):
    assert len(found) == len(expected)
    for index, (got, want) in enumerate(zip(found, expected)):
        assert got.shape == want.shape
        got, want = got.detach().cpu().double(), want.detach().cpu().double()
        assert (got - want).norm() <= TOLERANCES[dtype] * want.norm(), f"result {index}"


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def _labels(*shape):
    labels = torch.randint(77, shape)
    labels.view(-1)[0], labels.view(-1)[-1] = 3, 76
    return labels


def _m2rnn_inputs(*tokens, sequences):
    q, k, v = torch.randn(*tokens, 1, 16) / 2, torch.randn(*tokens, 2, 16) / 2, torch.randn(*tokens, 4, 16)
    return q, k, v, torch.randn(2, 16, 16) / 8, torch.rand(*tokens, 4), torch.randn(sequences, 4, 16, 16) / 2


def _linear_loss(reduction):
    return Call(
        lambda n: (torch.randn(2 * n, 24), torch.randn(77, 24) / 4, _labels(2 * n)),
        lambda x, w, labels: functional.fused_linear_cross_entropy(x, w, labels, reduction, 0.75, **LOSS_OPTIONS),
        lambda *tensors: reference.fused_linear_cross_entropy(
            *tensors, reduction=reduction, multiplier=0.75, **LOSS_OPTIONS
        ),
    )


CALLS = {
    "rmsnorm": Call(
        lambda n: (torch.randn(2, n, 96), torch.randn(96)),
        lambda x, w: functional.rmsnorm(x, w, 0.25, weight_offset=1.0),
        lambda x, w: reference.rmsnorm(x, 0.25, w, weight_offset=1.0),
    ),
    "fused_residual_add_rmsnorm": Call(
        lambda n: (torch.randn(2, n, 96), torch.randn(2, n, 96), torch.randn(96)),
        lambda x, r, w: functional.fused_residual_add_rmsnorm(x, r, w, 0.25, 0.5, weight_offset=1.0),
        lambda x, r, w: reference.rmsnorm(x, 0.25, w, r, 0.5, 1.0),
    ),
    "fused_residual_add_rmsnorm-plain": Call(
        lambda n: (torch.randn(2, n, 96), torch.randn(2, n, 96)),
        lambda x, r: functional.fused_residual_add_rmsnorm(x, r, None, 1e-5),
        lambda x, r: reference.rmsnorm(x, 1e-5, None, r),
    ),
    "swiglu": Call(
        lambda n: (torch.randn(2, n, 40), torch.randn(2, n, 40)),
        lambda gate, up: functional.swiglu(gate, up, activation="gelu_tanh"),
        lambda gate, up: reference.swiglu(gate, up, "gelu_tanh"),
    ),
    "swiglu_packed": Call(lambda n: (torch.randn(2, n, 80),), functional.swiglu_packed, reference.swiglu_packed),
    "swiglu_packed-halves": Call(
        lambda n: (torch.randn(2, n, 80),),
        lambda x: functional.swiglu_packed(x, layout="halves", activation="gelu"),
        lambda x: reference.swiglu_packed(x, "halves", "gelu"),
    ),
    "cross_entropy": Call(
        lambda n: (torch.randn(2 * n, 77) * 2, _labels(2 * n)),
        lambda x, labels: functional.cross_entropy(x, labels, "mean", 0.75, **LOSS_OPTIONS),
        lambda x, labels: reference.cross_entropy(x, labels, "mean", 0.75, **LOSS_OPTIONS),
    ),
    "cross_entropy-none": Call(
        lambda n: (torch.randn(2 * n, 77) * 2, _labels(2 * n)),
        lambda x, labels: functional.cross_entropy(x, labels, "none"),
        lambda x, labels: reference.cross_entropy(x, labels, "none"),
    ),
    "fused_linear_cross_entropy": _linear_loss("mean"),
    "fused_linear_cross_entropy-none": _linear_loss("none"),
    "m2rnn": Call(
        lambda n: _m2rnn_inputs(2, n, sequences=2),
        lambda *tensors: layers.m2rnn(*tensors, 0.5),
        lambda *tensors: reference.m2rnn(*tensors, 0.5),
    ),
    "m2rnn-packed": Call(
        lambda n: (*_m2rnn_inputs(2 * n, sequences=3), torch.tensor([0, 1, 1, 2 * n], dtype=torch.int32)),
        lambda *tensors: layers.m2rnn(*tensors[:-1], None, tensors[-1], 1),
        lambda *tensors: reference.m2rnn(*tensors[:-1], None, tensors[-1]),
    ),
}
