import pytest
import torch
from calls import OurOps

from xma_rs import functional

# The rounding of q, of k, of v and of the softmax's weights is each up to 2⁻⁴, and about 2.6% on average.
TOLERANCE = 0.08


def is_hopper(device):
    return device == "cuda" and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)


def qkv(device):
    return [torch.randn(2, 300, heads, 128, device=device, dtype=torch.bfloat16) for heads in (4, 2, 2)]


@pytest.mark.parametrize("transposed", [False, True])
def test_quantizing_rounds_as_pytorch_does(transposed, device):
    x = torch.randn(2, 200, 3, 32, dtype=torch.bfloat16)
    x[0, 5, 1, 7] = 1000
    with OurOps() as ours:
        values, scales = functional.quantize_fp8(x.to(device), transposed=transposed)
    blocks = torch.nn.functional.pad(x.float(), (0, 0, 0, 0, 0, 56)).unflatten(1, (2, 128))
    expected_scales = blocks.abs().amax((2, 4), keepdim=True) / torch.tensor([448.0])
    expected = (blocks * expected_scales.reciprocal()).to(torch.float8_e4m3fn).float().flatten(1, 2)
    assert torch.equal(scales.cpu(), expected_scales[:, :, 0, :, 0].transpose(1, 2))
    assert torch.equal(values.cpu().float(), expected.permute(0, 2, 3, 1) if transposed else expected[:, :200])
    assert torch.library.opcheck(*ours.calls[0], test_utils="test_faketensor") == {"test_faketensor": "SUCCESS"}


def test_elsewhere_than_hopper_it_is_unsupported(device):
    if is_hopper(device):
        pytest.skip("this is a Hopper GPU")
    with pytest.raises(RuntimeError, match=r"attention_fp8: .* does not support .* needs a Hopper GPU"):
        functional.attention_fp8(*qkv(device))


@pytest.mark.cuda
@pytest.mark.parametrize("causal", [False, True])
def test_it_is_near_attention_in_float32(causal):
    if not is_hopper("cuda"):
        pytest.skip("needs a Hopper GPU")
    q, k, v = qkv("cuda")
    found = functional.attention_fp8(q, k, v, causal=causal)
    expected = functional.attention(q.float(), k.float(), v.float(), causal=causal)
    assert found.dtype == torch.bfloat16 and (found - expected).norm() <= TOLERANCE * expected.norm()
    blocks = functional.quantize_fp8(q), functional.quantize_fp8(k), functional.quantize_fp8(v, transposed=True)
    assert torch.equal(functional.attention_fp8(*blocks, causal=causal), found)


def test_gradients_are_refused_and_not_dropped():
    q, k, v = qkv("cpu")
    with pytest.raises(RuntimeError, match="attention_fp8: there is no backward pass"):
        functional.attention_fp8(q, k.requires_grad_(), v)


def test_values_that_are_not_transposed_are_named():
    with pytest.raises(ValueError, match=r"attention_fp8: `v` has shape .* transposed"):
        functional.attention_fp8(*map(functional.quantize_fp8, qkv("cpu")))
