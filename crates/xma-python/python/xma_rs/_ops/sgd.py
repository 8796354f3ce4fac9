from typing import Any

import torch
from torch import Tensor

from .. import _native
from ._define import Launch, define


@define(
    "(Tensor(a!)[] weights, Tensor[] gradients, Tensor(b!)[] velocities, bool is_first_step, float lr, "
    "float weight_decay, float momentum, float dampening, bool nesterov, bool maximize) -> ()"
)
def sgd(launch: Launch, weights: list[Tensor], gradients: list[Tensor], *rest: Any) -> None:
    velocities, is_first_step, *settings = rest
    launch(_native.sgd, list(weights), list(gradients), list(velocities), tuple(settings), is_first_step)
    torch.autograd.graph.increment_version([*weights, *velocities])
