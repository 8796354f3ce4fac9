"""The race's gated recurrences, at the shapes of real hybrids, and the convolution before them."""

import math
import os
from collections.abc import Callable
from importlib import import_module as lib
from typing import Any

import cases
import torch
import torch.nn.functional as F
from cases import Race, case, rand
from scan import plain_gated_scan
from step_cases import both_forms
from torch import Tensor

# fla would hand the gated delta rule to FlashQLA, which has a row of its own.
os.environ["FLA_FLASH_QLA"] = "0"


def ours() -> Any:
    return lib("xma_rs.layers")


def log_decays(*shape: int, slow: bool = False) -> Tensor:
    """Some peers drop the history that quick gates have decayed. Slow ones keep it for thousands of tokens."""
    quick = F.logsigmoid(torch.randn(*shape, device=cases.DEVICE) + 3)
    return (torch.full_like(quick, -1e-3) if slow else quick).requires_grad_()


def strengths(*shape: int) -> Tensor:
    return torch.rand(*shape, device=cases.DEVICE).to(cases.DTYPE).requires_grad_()


def scan_inputs(batch: int, length: int, key_heads: int, heads: int, key: int, value: int) -> list[Tensor]:
    return [*(rand(batch, length, key_heads, key) for _ in "qk"), rand(batch, length, heads, value)]


def traffic(inputs: list[Tensor], y: Tensor) -> tuple[int, int]:
    """Backward reads the inputs again, and writes their gradients."""
    read = sum(tensor.nbytes for tensor in inputs)
    return read + y.nbytes, 3 * read + 2 * y.nbytes


def mixed_offsets(tokens: int) -> Tensor:
    """Sequences of up to an eighth of the tokens."""
    ends = torch.randint(1, tokens // 8 + 1, (tokens,)).cumsum(0)
    return torch.tensor([0, *ends[ends < tokens].tolist(), tokens], dtype=torch.int32, device=cases.DEVICE)


@case("gated_delta_rule/B4_S4096_N16on32_128x128", 4, 4096, 16, 32, 128, 128)
@case("gated_delta_rule/B1_S32768_N16_128x128_packed", 1, 32768, 16, 16, 128, 128, packed=True)
@case("gated_delta_rule/B1_S32768_N4on8_128x128", 1, 32768, 4, 8, 128, 128)
@case("gated_delta_rule/B1_S32768_N4on8_128x128_slow", 1, 32768, 4, 8, 128, 128, slow=True)
@case("gated_delta_rule/B4_S4096_N30_96x192", 4, 4096, 30, 30, 96, 192)
@case("gated_delta_rule/B8_S4096_N2_256x512", 8, 4096, 2, 2, 256, 512)
def gated_delta_rule(*sizes: int, packed: bool = False, slow: bool = False) -> Race:
    q, k, v = scan_inputs(*sizes)
    args = [q, k, v, log_decays(*v.shape[:3], slow=slow), strengths(*v.shape[:3])]
    offsets = mixed_offsets(q.shape[1]) if packed and len(q) == 1 else None
    theirs = {"use_qk_l2norm_in_kernel": True, "cu_seqlens": offsets}
    contestants = {
        "ours": lambda: ours().gated_scan(*args, normalize_qk=True, cu_seqlens=offsets)[0],
        "fla": lambda: lib("fla.ops.gated_delta_rule").chunk_gated_delta_rule(*args, **theirs)[0],
    }
    if q.shape[3] == v.shape[3] == 128:
        contestants["flash_qla"] = lambda: lib("flash_qla").chunk_gated_delta_rule(*args, **theirs)[0]

    def plain() -> Tensor:
        lengths = [q.shape[1]] if offsets is None else offsets.diff().tolist()
        sequences = zip(*(tensor.split(lengths, 1) for tensor in args), strict=True)
        return torch.cat([plain_gated_scan(*sequence, normalize=True) for sequence in sequences], 1)

    return Race(args, contestants, traffic(args, v), judge=plain)


@case("kda/B4_S4096_N32_128x128", 4, 4096, 32, 32, 128, 128)
def kda(*sizes: int, slow: bool = False) -> Race:
    """cuDNN's fastest plan takes queries and keys of unit length and an f32 beta, so all get those."""
    q, k, v = scan_inputs(*sizes)
    q, k = (F.normalize(x.detach(), dim=-1).requires_grad_() for x in (q, k))
    beta = strengths(*v.shape[:3]).detach().float().requires_grad_()
    args = [q, k, v, log_decays(*v.shape[:3], q.shape[3], slow=slow), beta]
    offsets = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device) * q.shape[1]

    def cudnn() -> Any:
        scan = lib("cudnn.linear_attention.ops").kimi_delta_attention
        return scan(*(x.flatten(0, 1) for x in args), offsets)[0].view_as(v)

    contestants = {
        "ours": lambda: ours().gated_scan(*args)[0],
        "fla": lambda: lib("fla.ops.kda").chunk_kda(*args)[0],
        "cudnn": cudnn,
    }
    return Race(args, contestants, traffic(args, v), judge=lambda: plain_gated_scan(*args))


@case("kda_with_gates/B4_S4096_N32_128x128", 4, 4096, 32, 32, 128, 128)
def kda_with_gates(*sizes: int) -> Race:
    """As Kimi Linear calls it, on a projection's outputs."""
    q, k, v = scan_inputs(*sizes)
    heads, key = v.shape[2], q.shape[3]
    a, beta = rand(*v.shape[:3], key), strengths(*v.shape[:3])
    a_log = torch.rand(heads, device=q.device).requires_grad_()
    bias = (torch.rand(heads * key, device=q.device) - 4).requires_grad_()
    args = [q, k, v, a, beta, a_log, bias]
    options = {"A_log": a_log, "dt_bias": bias, "use_gate_in_kernel": True, "use_qk_l2norm_in_kernel": True}

    def plain() -> Tensor:
        g = -a_log.exp()[:, None] * F.softplus(a + bias.view(heads, key))
        return plain_gated_scan(q, k, v, g, beta, normalize=True)

    contestants = {
        "ours": lambda: lib("xma_rs.compat.fla").chunk_kda(*args[:5], **options)[0],
        "fla": lambda: lib("fla.ops.kda").chunk_kda(*args[:5], **options)[0],
    }
    return Race(args, contestants, traffic(args, v), judge=plain)


@case("gla/B4_S4096_N16_128x128", 4, 4096, 16, 16, 128, 128)
def gla(*sizes: int) -> Race:
    q, k, v = scan_inputs(*sizes)
    args = [q, k, v, log_decays(*v.shape[:3], q.shape[3])]
    contestants = {"ours": lambda: ours().gated_scan(*args)[0], "fla": lambda: lib("fla.ops.gla").chunk_gla(*args)[0]}
    return Race(args, contestants, traffic(args, v), judge=lambda: plain_gated_scan(*args))


@case("mamba2/B4_S4096_N8on64_128x64", 4, 4096, 8, 64, 128, 64)
@case("mamba2/B1_S32768_N1on48_128x64", 1, 32768, 1, 48, 128, 64)
def mamba2(*sizes: int, slow: bool = False) -> Race:
    c, b, x = scan_inputs(*sizes)
    dt, d = rand(*x.shape[:3]), rand(x.shape[2], dtype=torch.float32)
    a = ((-1 - 3 * torch.rand_like(d)) * (0.01 if slow else 1)).requires_grad_()
    bias = (torch.rand_like(d) - 4).requires_grad_()

    def theirs() -> Any:
        scan = lib("mamba_ssm.ops.triton.ssd_combined").mamba_chunk_scan_combined
        return scan(x, dt, a, b, c, 256, D=d, dt_bias=bias, dt_softplus=True)

    def plain() -> Tensor:
        step = F.softplus(dt + bias)
        y = plain_gated_scan(c, b, x * step[..., None], step * a) * math.sqrt(c.shape[3])
        return (y + x * d[:, None]).to(x.dtype)

    args = [x, dt, a, b, c, d, bias]
    contestants = {"ours": lambda: ours().mamba2(*args[:6], None, bias, dt_softplus=True)[0], "mamba_ssm": theirs}
    return Race(args, contestants, traffic(args, x), judge=plain)


def add_sweep(build: Callable[..., Race], heads: tuple[int, ...], *lengths: tuple[int, int]) -> None:
    """A model's heads at batches and lengths that the kernels were not tuned for. Every other one has slow gates."""
    key_heads, value_heads, key, value = heads
    for index, (batch, length) in enumerate(lengths):
        shape = f"B{batch}_S{length}_N{key_heads}on{value_heads}_{key}x{value}" + "_slow" * (index % 2)
        case(f"sweep/{build.__name__}/{shape}", batch, length, *heads, slow=index % 2 == 1)(build)


add_sweep(gated_delta_rule, (16, 32, 128, 128), (1, 64), (64, 64), (1, 1000), (16, 300), (1, 65536), (3, 5000))
add_sweep(gated_delta_rule, (30, 30, 96, 192), (1, 2048), (32, 200), (1, 16384))
add_sweep(gated_delta_rule, (2, 2, 256, 512), (1, 8192), (64, 512))
add_sweep(kda, (32, 32, 128, 128), (1, 64), (1, 3000), (32, 500), (1, 32768))
add_sweep(mamba2, (8, 64, 128, 64), (1, 64), (1, 2000), (64, 256), (1, 65536))
add_sweep(mamba2, (1, 48, 128, 64), (1, 512), (8, 2048), (64, 64))
add_sweep(mamba2, (1, 24, 256, 128), (2, 4096), (16, 700))


@case("gated_step/B1_N16on32_128x128", 1, 16, 32, 128, 128)
@case("gated_step/B64_N16on32_128x128", 64, 16, 32, 128, 128)
def gated_step(batch: int, key_heads: int, heads: int, key: int, value: int) -> Race:
    args = [
        *scan_inputs(batch, 1, key_heads, heads, key, value),
        log_decays(batch, 1, heads),
        strengths(batch, 1, heads),
    ]
    q, k, v, g, beta = (tensor.detach() for tensor in args)
    states, slots = torch.randn(batch, heads, key, value, device=q.device), torch.arange(batch, device=q.device)

    def theirs() -> Any:
        step = lib("fla.ops.gated_delta_rule").fused_recurrent_gated_delta_rule
        options = {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return step(q, k, v, g=g, beta=beta, **options)[0]

    return Race(
        [],
        both_forms("gated_step", q, k, v, g, beta, states, slots=slots, normalize_qk=True) | {"fla": theirs},
        bytes=(2 * states.nbytes, 0),
        passes=("fwd",),
        judge=lambda: plain_gated_scan(q, k, v, g, beta, states, normalize=True),
    )


@case("causal_conv1d/B4_S4096_C8192", 4, 4096, 8192)
def causal_conv1d(batch: int, length: int, channels: int) -> Race:
    x, weight = rand(batch, length, channels), rand(channels, 4, std=0.5)
    contestants = {
        "ours": lambda: ours().causal_conv1d(x, weight, activation="silu")[0],
        "fla": lambda: lib("fla.modules.causal_conv1d.ops").causal_conv1d(x, weight, activation="silu")[0],
        "eager": lambda: F.silu(F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], groups=channels)).mT,
    }
    return Race([x, weight], contestants, bytes=(2 * x.nbytes, 5 * x.nbytes))
