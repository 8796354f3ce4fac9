"""The race's gated norms, at the shapes of real hybrids, and layer norm."""

from importlib import import_module as lib
from typing import Any

import cases
import torch.nn.functional as F
from cases import Race, case, rand, torch_pair
from torch import Tensor

cases.TINY |= {"gated_norm": (8, 2, 32), "sliced_gated_norm": (8, 2, 32), "grouped_norm": (8, 64, 16)}
cases.TINY |= {"layer_norm": (8, 64)}

EPS = 1e-5


def ours() -> Any:
    return lib("xma_rs.functional")


def projected(tokens: int, *shape: int) -> Tensor:
    """A third of the columns of a projection. It is a leaf, so that no contestant pays to pad its gradient."""
    return rand(tokens, 3, *shape).detach()[:, 1].requires_grad_()


def gated(x: Tensor, z: Tensor, group_size: int, norm_before_gate: bool) -> Race:
    weight = rand(x.shape[-1])

    def plain(x: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        wide, gate = x.float(), F.silu(z.float())
        groups = (wide if norm_before_gate else wide * gate).unflatten(-1, (-1, group_size))
        y: Tensor = (groups * (groups.square().mean(-1, keepdim=True) + EPS).rsqrt()).flatten(-2) * weight
        return (y * gate if norm_before_gate else y).to(x.dtype)

    def theirs(module: str) -> Any:
        return lib(module).rmsnorm_fn(x, weight, None, z, EPS, group_size, norm_before_gate)

    options = {"group_size": group_size, "norm_before_gate": norm_before_gate}
    contestants = {
        "ours": lambda: ours().gated_rmsnorm(x, z, weight, EPS, **options),
        "fla": lambda: theirs("fla.modules.norm.layernorm_gated"),
        "mamba_ssm": lambda: theirs("mamba_ssm.ops.triton.layernorm_gated"),
    }
    if norm_before_gate:
        contestants["fla_fused"] = lambda: lib("fla.modules.norm.fused_norm_gate").rms_norm_gated(
            x, z, weight, None, eps=EPS
        )
    return Race([x, z, weight], contestants | torch_pair(plain, x, z, weight), bytes=(3 * x.nbytes, 8 * x.nbytes))


@case("gated_norm/524288x128", 16384, 32, 128)
def gated_norm(tokens: int, heads: int, size: int) -> Race:
    """Qwen3.5's, with a gate that has a projection of its own."""
    return gated(rand(tokens * heads, size), rand(tokens * heads, size), size, True)


@case("gated_norm/16384x32x128_sliced", 16384, 32, 128)
def sliced_gated_norm(tokens: int, heads: int, size: int) -> Race:
    return gated(rand(tokens, heads, size), projected(tokens, heads, size), size, True)


@case("gated_norm/16384x4096_groups_of_512", 16384, 4096, 512)
@case("gated_norm/16384x4096_one_group", 16384, 4096, 4096)
def grouped_norm(tokens: int, width: int, group_size: int) -> Race:
    """Mamba-2's."""
    return gated(rand(tokens, width), projected(tokens, width), group_size, False)


@case("layer_norm/32768x4096", 32768, 4096)
@case("layer_norm/131072x768", 2**17, 768)
def layer_norm(rows: int, width: int) -> Race:
    x, weight, bias = rand(rows, width), rand(width), rand(width)
    contestants = {
        "ours": lambda: ours().layer_norm(x, weight, bias, EPS),
        "fla": lambda: lib("fla.modules.norm.layernorm").layer_norm(x, weight, bias, eps=EPS),
    }
    in_torch = torch_pair(lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias, EPS), x, weight, bias)
    return Race([x, weight, bias], contestants | in_torch, bytes=(2 * x.nbytes, 5 * x.nbytes))
