"""Stochastic gradient descent, with many tensors to a launch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ._arguments import check_backend, check_count
from ._ops import sgd as _sgd
from .accelerator import KernelBackend

__all__ = ["SGD", "SGDParamsGroup", "sgd"]


def _local_parts(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """This process's shards of a weight and of what goes with it, if they are `DTensor`s."""
    placements = [getattr(tensor, "placements", None) for tensor in tensors]
    if any(placement != placements[0] for placement in placements):
        raise ValueError(f"sgd: a weight, its gradient and its buffer have placements {placements}; expected the same")
    return tensors if placements[0] is None else [tensor.to_local() for tensor in tensors]  # type: ignore[attr-defined]


@torch.no_grad()
def sgd(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    momentum_buffer_list: Sequence[Tensor | None],
    lr: float,
    weight_decay: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    step: int,
    *,
    kernel_backend: KernelBackend | None = None,
) -> None:
    """Takes step number `step`, counted from 1, as `torch.optim.SGD` does. Without momentum no buffer is used."""
    check_backend("sgd", kernel_backend)
    check_count("sgd", "step", step, 1)
    buffers = [buffer for buffer in momentum_buffer_list if buffer is not None]
    for name, tensors in [("grads", grads)] + [("momentum_buffer_list", buffers)] * bool(momentum):
        if len(tensors) != len(params):
            raise ValueError(f"sgd: `{name}` has {len(tensors)} tensors; expected {len(params)}, as `params` has")
    by_device: dict[torch.device, tuple[list[Tensor], ...]] = defaultdict(lambda: ([], [], []))
    for parts in zip(params, grads, *[buffers] * bool(momentum)):
        for column, part in zip(by_device[parts[0].device], _local_parts(parts)):
            column.append(part)
    for columns in by_device.values():
        _sgd.sgd(*columns, step == 1, lr, weight_decay, momentum, dampening, nesterov, maximize)


@dataclass
class SGDParamsGroup:
    """Named parameters that share settings. Their float32 buffers are made at once, or with `_lazy_init` when used."""

    params: dict[str, Tensor]
    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    maximize: bool
    step: int = 0
    momentum_buffers: dict[str, Tensor | None] = field(init=False, default_factory=dict)
    _lazy_init: bool = False

    def __post_init__(self) -> None:
        if not self._lazy_init:
            for name in self.params:
                self._buffer(name)

    def _buffer(self, name: str) -> Tensor | None:
        if self.momentum and self.momentum_buffers.get(name) is None:
            self.momentum_buffers[name] = torch.zeros_like(self.params[name].detach(), dtype=torch.float32).contiguous()
        return self.momentum_buffers.get(name)

    def get_params_for_optimization(self) -> tuple[list[Tensor], list[Tensor], list[Tensor | None]]:
        """The parameters that have gradients, those gradients, and their buffers."""
        grads = {name: weight.grad for name, weight in self.params.items() if weight.grad is not None}
        return [self.params[name] for name in grads], list(grads.values()), [self._buffer(name) for name in grads]

    def increment_step(self) -> int:
        self.step += 1
        return self.step


class SGD:
    """Runs `sgd` on each group. Gradients are left as they are."""

    def __init__(self, param_groups: list[SGDParamsGroup]) -> None:
        self.param_groups = param_groups

    def step(self, kernel_backend: KernelBackend | None = None) -> None:
        for group in self.param_groups:
            settings = group.lr, group.weight_decay, group.momentum, group.dampening, group.nesterov, group.maximize
            params, grads, buffers = group.get_params_for_optimization()
            sgd(params, grads, buffers, *settings, group.step + 1, kernel_backend=kernel_backend)
            group.increment_step()
