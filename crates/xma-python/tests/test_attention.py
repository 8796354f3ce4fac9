import pytest
import torch
from calls import assert_near, results

from xma_rs import functional


def qkv(device, queries=70, keys=70):
    shapes = (2, queries, 4, 16), (2, keys, 2, 16), (2, keys, 2, 16)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("causal", [False, True])
def test_agrees_with_pytorch(causal, device):
    def theirs(*tensors):
        heads_first = (t.double().transpose(1, 2) for t in tensors)
        y = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)
        return [y.transpose(1, 2)]

    inputs = qkv(device)
    found = results(lambda *tensors: [functional.attention(*tensors, causal=causal)], inputs)
    assert_near(found, results(theirs, inputs), torch.float32)


def test_pieces_merge_by_their_log_sum_exp(device):
    """The second piece is hidden from the first 30 queries, and the gradients pass through `lse`."""

    def in_pieces(q, k, v):
        pieces = [
            functional.attention_and_lse(q, k[:, start:end], v[:, start:end], causal=True, position_offsets=(0, start))
            for start, end in ((0, 30), (30, 70))
        ]
        ys, lses = (torch.stack(each) for each in zip(*pieces))
        assert lses[1, :, :30].isneginf().all()
        return (lses.softmax(0)[..., None] * ys).sum(0), lses.logsumexp(0)

    def whole(q, k, v):
        scores = torch.einsum("bqnd,bknd->bnqk", q, k.repeat_interleave(2, 2)) / 4
        scores = scores.masked_fill(torch.ones(70, 70, dtype=torch.bool, device=device).triu(1), -torch.inf)
        return functional.attention(q, k, v, causal=True), scores.logsumexp(-1).transpose(1, 2)

    inputs = qkv(device)
    assert_near(results(in_pieces, inputs), results(whole, inputs), torch.float32)


def test_backward_keeps_nothing_quadratic(device):
    inputs, saved = qkv(device, 256, 256), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        y = functional.attention(*inputs, causal=True)
    assert sum(saved) == sum(t.numel() for t in inputs) + y.numel() + y[..., 0].numel()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"window": 0}, "`window` has value 0"),
        ({"window": -3}, "`window` has value -3"),
        ({"softcap": 0.0}, "`softcap` has value 0"),
        ({"position_offsets": (-1, 0)}, "`position_offsets`"),
        ({"position_offsets": (1, 2, 3)}, "`position_offsets`"),
        ({"alibi_slopes": torch.ones(3)}, "`alibi_slopes` has shape"),
        ({"cu_seqlens_q": torch.tensor([0, 70])}, "`q` has shape"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(options, named):
    with pytest.raises(ValueError, match=f"attention: {named}"):
        functional.attention(*qkv("cpu"), **options)
