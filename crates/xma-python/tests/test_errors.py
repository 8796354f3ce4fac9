import re

import pytest
import torch
from calls import CALLS

import xma_rs
from xma_rs import KernelBackend, functional, layers


def m2rnn_with(x, **changes):
    names = "query", "key", "value", "weight", "forget_input", "input_state"
    return layers.m2rnn(**dict(zip(names, CALLS["m2rnn"].inputs(x.device))) | changes)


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
    '`activation` has value "swish"; expected one of': lambda x, _: functional.swiglu(x, x, activation="swish"),
    "swiglu_packed: `x` has shape [4, 7]": lambda x, _: functional.swiglu_packed(x[:, :7]),
    "swiglu_packed: `x` has shape []": lambda x, _: functional.swiglu_packed(x[0, 0]),
    "cross_entropy: `labels` has dtype f32": lambda x, labels: functional.cross_entropy(x, labels.float()),
    "cross_entropy: `labels` has shape [3]": lambda x, labels: functional.cross_entropy(x, labels[:3]),
    '`reduction` has value "avg"': lambda x, labels: functional.cross_entropy(x, labels, "avg"),
    "fused_linear_cross_entropy: `weight` has dtype f16": lambda x, labels: functional.fused_linear_cross_entropy(
        x, x.half(), labels
    ),
    "m2rnn: `k` has shape [4, 8]; expected [batch, length, heads, key]": lambda x, _: m2rnn_with(x, key=x),
    "m2rnn: `forget` has 3 heads": lambda x, _: m2rnn_with(x, forget_input=x.new_zeros(2, 9, 3)),
    "m2rnn: `state` has shape [4, 8]": lambda x, _: m2rnn_with(x, input_state=x),
    "rmsnorm: `kernel_backend` has value": lambda x, _: functional.rmsnorm(x, None, kernel_backend=KernelBackend.nki),
    "M2RNN: the numbers of heads": lambda *_: layers.M2RNN(8, 4, 4, 8, 3, 1, 4, 4, 4, False, None),
    "devices": lambda x, _: functional.swiglu(x, x.to("meta")),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_bad_arguments_are_named(message, device):
    x, labels = torch.randn(4, 8, device=device), torch.arange(4, device=device)
    with pytest.raises(ValueError, match=re.escape(message)):
        REFUSALS[message](x, labels)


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


def test_scratch_that_cannot_be_had_is_an_error(device):
    x, weight = torch.ones(1, 1, device=device).expand(2**20, 1), torch.ones(1, 1, device=device).expand(2**26, 1)
    labels = torch.zeros(2**20, dtype=torch.int64, device=device)
    with pytest.raises(RuntimeError, match=f"{2**48} bytes"):
        functional.fused_linear_cross_entropy(x, weight, labels, scratch_budget=2**60)
    assert functional.fused_linear_cross_entropy(x[:2], weight[:1], labels[:2]).abs() < 1e-6
