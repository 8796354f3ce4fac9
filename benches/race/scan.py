"""M2RNN in plain PyTorch and float32, at the race's sizes."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Steps whose states are kept at once. All of them would not fit.
SPAN = 128


def plain_m2rnn(q: Tensor, k: Tensor, v: Tensor, weight: Tensor, forget: Tensor, limit: float) -> Tensor:
    """`q` and `k` have one head or all of them."""
    matrices = weight.float()

    def span(state: Tensor, *tokens: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for query, key, value, gate in zip(*(t.unbind(1) for t in tokens)):
            candidate = torch.addcmul(state @ matrices, key, value).tanh()
            state = torch.lerp(candidate, state, gate)
            if state.requires_grad:
                state.register_hook(lambda gradient: gradient.clamp(-limit, limit))
            outputs.append((query * state).sum(-2))
        return state, torch.stack(outputs, 1)

    tokens = q[..., None], k[..., None], v[..., None, :], forget[..., None, None]
    state, parts = matrices.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for part in zip(*(t.float().split(SPAN, 1) for t in tokens)):
        state, outputs = checkpoint(span, state, *part, use_reentrant=False)
        parts.append(outputs)
    return torch.cat(parts, 1).to(q.dtype)
