"""The recurrences in plain PyTorch and float32, at the race's sizes. Tokens are `[batch, length]`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Steps whose states are kept at once. All of them would not fit.
SPAN = 128

Advance = Callable[..., tuple[Tensor, Tensor]]


def in_spans(span: Advance, state: Tensor, tokens: Sequence[Tensor]) -> Tensor:
    parts = []
    for part in zip(*(t.float().split(SPAN, 1) for t in tokens)):
        state, outputs = checkpoint(span, state, *part, use_reentrant=False)
        parts.append(outputs)
    return torch.cat(parts, 1).to(tokens[0].dtype)


def stepwise(step: Advance, state: Tensor, tokens: Sequence[Tensor]) -> Tensor:
    def span(state: Tensor, *part: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for token in zip(*(t.unbind(1) for t in part)):
            state, y = step(state, *token)
            outputs.append(y)
        return state, torch.stack(outputs, 1)

    return in_spans(span, state, tokens)


def plain_m2rnn(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, forget: Tensor, limit: float) -> Tensor:
    """`q` and `k` have one head or all of them."""
    matrices = weight.float()

    def step(state: Tensor, query: Tensor, key: Tensor, value: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        state = torch.lerp(torch.addcmul(state @ matrices, key, value).tanh(), state, gate)
        if state.requires_grad:
            state.register_hook(lambda gradient: gradient.clamp(-limit, limit))
        return state, (query * state).sum(-2)

    tokens = q[..., None], k[..., None], v[..., None, :], forget[..., None, None]
    return stepwise(step, matrices.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), tokens)


def plain_rnn(*arguments: Tensor) -> Tensor:
    """An input and its weight give the RNN, and three such pairs the GRU."""
    weights = [weight.float() for weight in arguments[1::2]]

    def step(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        def mixed(index: int, h: Tensor) -> Tensor:
            return torch.baddbmm(inputs[index].transpose(0, 1), h, weights[index])

        if len(inputs) == 1:
            state = mixed(0, state).tanh()
        else:
            state = torch.lerp(mixed(0, state * mixed(2, state).sigmoid()).tanh(), state, mixed(1, state).sigmoid())
        return state, state.transpose(0, 1)

    batch, _, heads, size = arguments[0].shape
    return stepwise(step, weights[0].new_zeros(heads, batch, size), arguments[::2])


def plain_linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    def span(state: Tensor, *part: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = (t.transpose(1, 2) for t in part)
        y = (query @ key.mT).tril() @ value + query @ state
        return state + key.mT @ value, y.transpose(1, 2) * q.shape[-1] ** -0.5

    return in_spans(span, q.new_zeros(len(q), *q.shape[2:], v.shape[-1], dtype=torch.float32), (q, k, v))


def plain_gated_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
    state: Tensor | None = None,
    *,
    normalize: bool = False,
) -> Tensor:
    """A token at a time. Training keeps every state, so at the race's sizes it can judge only a forward pass."""
    dtype, heads, v = v.dtype, v.shape[2], v.float()
    q, k = (t.float().repeat_interleave(heads // t.shape[2], 2) for t in (q, k))
    if normalize:
        q, k = (t * torch.rsqrt(t.square().sum(-1, keepdim=True) + 1e-6) for t in (q, k))
    state, rows = v.new_zeros(len(v), heads, k.shape[3], v.shape[3]) if state is None else state, []
    for t in range(v.shape[1]):
        state = state * log_decay[:, t].exp().view(len(v), heads, -1, 1)
        u = (
            v[:, t, :, None]
            if beta is None
            else beta[:, t, :, None, None] * (v[:, t, :, None] - k[:, t, :, None] @ state)
        )
        state = state + k[:, t, :, :, None] * u
        rows.append((q[:, t, :, None] @ state)[:, :, 0])
    return torch.stack(rows, 1).mul(q.shape[3] ** -0.5).to(dtype)
