"""The mixture of experts. Its weights load and save, but this release cannot run it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._arguments import no_kernel, without_kernel
from ..accelerator import KernelBackend

__all__ = ["Experts", "MoE", "down_projection_experts", "up_projection_experts"]

down_projection_experts = without_kernel("down_projection_experts")
up_projection_experts = without_kernel("up_projection_experts")


class Experts(nn.Module):
    """One linear map for each expert: `weight` is `[num_experts, out_features, in_features]`."""

    N_array: Tensor
    K_array: Tensor

    def __init__(
        self, num_experts: int, in_features: int, out_features: int, add_bias: bool = True, std: float | None = None
    ) -> None:
        super().__init__()
        self.num_experts, self.in_features, self.out_features, self.std = num_experts, in_features, out_features, std
        self.weight = nn.Parameter(torch.empty(num_experts, out_features, in_features))
        self.bias = nn.Parameter(torch.empty(num_experts, out_features)) if add_bias else None
        # Nothing here reads these, but XMA's checkpoints have them.
        for name in ("N_array", "K_array"):
            self.register_buffer(name, torch.empty(num_experts, dtype=torch.uint32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.in_features**-0.5 if self.std is None else self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        for sizes, size in (self.N_array, self.out_features), (self.K_array, self.in_features):
            sizes.fill_(size)


class MoE(nn.Module):
    """Sends each token through its `num_experts_per_tok` best experts. Returns the result and the router's logits."""

    def __init__(
        self,
        num_experts: int,
        num_experts_per_tok: int,
        hidden_size: int,
        intermediate_size: int,
        activation_function: Callable[[Tensor], Tensor],
        is_glu: bool,
        add_bias: bool,
        std: float,
    ) -> None:
        super().__init__()
        self.top_k, self.act = num_experts_per_tok, activation_function
        self.gate = nn.Linear(hidden_size, num_experts, bias=False)
        self.c_fc = Experts(num_experts, hidden_size, intermediate_size * (2 if is_glu else 1), add_bias, std)
        self.c_proj = Experts(num_experts, intermediate_size, hidden_size, add_bias, std)

    def forward(self, x: Tensor, *, kernel_backend: KernelBackend | None = None) -> tuple[Tensor, Tensor]:
        raise no_kernel("MoE")
