"""The race's steps of decoding: one token of each sequence, with its state updated in place.

The peers take the batch's states in order, and so does `ours`. `ours_by_slots` finds them by their indices. Upstream
has no step, so it runs its scan from a state, and writes the next state elsewhere.
"""

from collections.abc import Callable
from importlib import import_module as lib
from typing import Any

import cases
import torch
import torch.nn.functional as F
from cases import Contestant, Race, case, path_of, torch_pair
from torch import Tensor

TINY = {"causal_conv1d_step": (2, 16), "rnn_step": (2, 3, 16), "gru_step": (2, 3, 16), "m2rnn_step": (2, 3, 16, 16)}
if cases.IS_REHEARSAL:
    cases.TINY.update(TINY)


def constant(*shape: int, std: float = 1.0) -> Tensor:
    return cases.rand(*shape, std=std).detach()


def pool(batch: int, *shape: int, f32_states: bool = False) -> tuple[Tensor, Tensor]:
    states = constant(batch, *shape, std=0.5)
    return states.float() if f32_states else states, torch.arange(batch, device=cases.DEVICE)


def both_forms(step: str, *args: Tensor | None, slots: Tensor, **options: Any) -> dict[str, Contestant]:
    return {
        "ours": lambda: getattr(lib("xma_rs.layers"), step)(*args, **options),
        "ours_by_slots": lambda: getattr(lib("xma_rs.layers"), step)(*args, slots, **options),
    }


def against_upstream(op: str, args: list[Tensor], states: Tensor, slots: Tensor, plain: Callable[[], Tensor]) -> Race:
    def upstream() -> Any:
        module = lib("xma.layers")
        return getattr(module, op)(*args, states, **path_of(module))[0]

    contestants = both_forms(f"{op}_step", *args, states, slots=slots) | {"upstream": upstream}
    read = sum(tensor.nbytes for tensor in args)
    return Race([], contestants, (2 * states.nbytes + read, 0), passes=("fwd",), judge=lambda: plain().to(cases.DTYPE))


@case("m2rnn_step/B1_N84_K64_V16_shared_qk", 1, 84, 64, 16)
@case("m2rnn_step/B64_N84_K64_V16_shared_qk", 64, 84, 64, 16)
@case("m2rnn_step/B64_N84_K64_V16_shared_qk_f32_states", 64, 84, 64, 16, f32_states=True)
@case("m2rnn_step/B64_N16_K64_V64_shared_qk", 64, 16, 64, 64)
def m2rnn_step(batch: int, heads: int, key: int, value: int, f32_states: bool = False) -> Race:
    q, k = (constant(batch, 1, 1, key, std=key**-0.5) for _ in "qk")
    v, weight = constant(batch, 1, heads, value), constant(heads, value, value, std=0.5 * value**-0.5)
    forget = torch.rand(batch, 1, heads, device=cases.DEVICE).to(cases.DTYPE)
    states, slots = pool(batch, heads, key, value, f32_states=f32_states)

    def plain() -> Tensor:
        candidate = (states.float() @ weight.float() + k.mT.float() * v.transpose(1, 2)).tanh()
        return (q.float() @ candidate.lerp(states.float(), forget.mT[..., None].float())).transpose(1, 2)

    return against_upstream("m2rnn", [q, k, v, weight, forget], states, slots, plain)


def vector_step(op: str, gates: int, batch: int, heads: int, dim: int) -> Race:
    pairs = [(constant(batch, 1, heads, dim), constant(heads, dim, dim, std=0.5 * dim**-0.5)) for _ in range(gates)]
    states, slots = pool(batch, heads, dim)

    def mixed(gate: int, state: Tensor) -> Tensor:
        x, weight = pairs[gate]
        return x + torch.einsum("bthi,hij->bthj", state, weight.float())

    def plain() -> Tensor:
        state = states[:, None].float()
        if gates == 1:
            return mixed(0, state).tanh()
        return mixed(0, state * mixed(2, state).sigmoid()).tanh().lerp(state, mixed(1, state).sigmoid())

    return against_upstream(op, [tensor for pair in pairs for tensor in pair], states, slots, plain)


@case("rnn_step/B64_N85_H16", 64, 85, 16)
@case("rnn_step/B64_N16_H64", 64, 16, 64)
def rnn_step(batch: int, heads: int, dim: int) -> Race:
    return vector_step("rnn", 1, batch, heads, dim)


@case("gru_step/B64_N85_H16", 64, 85, 16)
@case("gru_step/B64_N16_H64", 64, 16, 64)
def gru_step(batch: int, heads: int, dim: int) -> Race:
    return vector_step("gru", 3, batch, heads, dim)


@case("causal_conv1d_step/B1_C8192", 1, 8192)
@case("causal_conv1d_step/B64_C8192", 64, 8192)
@case("causal_conv1d_step/B256_C8192", 256, 8192)
def causal_conv1d_step(batch: int, channels: int) -> Race:
    """A state has as many inputs as the weight has taps, as in fla and transformers."""
    x, weight = constant(batch, 1, channels), constant(channels, 4, std=0.5)
    states, slots = pool(batch, channels, 4)

    def plain(x: Tensor, weight: Tensor, states: Tensor) -> Tensor:
        window = torch.cat([states[..., 1:], x.mT], -1)
        states.copy_(window)
        return F.silu((window.float() * weight).sum(-1))[:, None].to(x.dtype)

    def theirs() -> Any:
        return lib("fla.modules.causal_conv1d.ops").causal_conv1d_update(x, states, weight=weight, activation="silu")[0]

    contestants = both_forms("causal_conv1d_step", x, weight, None, states, slots=slots, activation="silu")
    contestants["fla"] = theirs
    traffic = 2 * (states.nbytes + x.nbytes) + weight.nbytes
    return Race([], contestants | torch_pair(plain, x, weight, states), (traffic, 0), passes=("fwd",))
