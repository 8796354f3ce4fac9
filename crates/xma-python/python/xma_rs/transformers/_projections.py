"""Several linear layers that read one input."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._arguments import autocast
from .._custom_op import Context
from .._modules import is_plain_linear


class _Projections(torch.autograd.Function):
    """Each product adds to the input's gradient as it is made, where autograd would take a pass for each sum."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        """`parameters` are the weights, and then as many biases, of which any may be None."""
        count = len(parameters) // 2
        weights, biases = parameters[:count], parameters[count:]
        ctx.shape = x.shape
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1 : 1 + count]) else None, *weights)
        # With a bias the result is a view, which autograd would not let anything change in place.
        return tuple(
            [linear(x, w) if bias is None else linear(x, w, bias).detach() for w, bias in zip(weights, biases)]
        )

    @staticmethod
    def backward(ctx: Context, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        dys = [dy.flatten(0, -2) for dy in incoming]
        dx = dys[0].mm(weights[0])
        for dy, weight in zip(dys[1:], weights[1:]):
            # If backward runs under autocast, that has cast the first product, and leaves this one alone.
            dx.addmm_(dy.to(dx.dtype), weight.to(dx.dtype))
        rows = None if x is None else x.flatten(0, -2)
        dweights = [
            dy.t().mm(rows) if rows is not None and is_needed else None for dy, is_needed in zip(dys, needs[1:])
        ]
        dbiases = [dy.sum(0) if is_needed else None for dy, is_needed in zip(dys, needs[1 + len(dys) :])]
        return dx.view(ctx.shape), *dweights, *dbiases


# PyTorch's wrapper only looks again for transforms.
_apply: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _Projections).apply


def project(x: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """Each layer's result for `x`, which is `[..., tokens, width]`."""
    # A compiler fuses the sums by itself.
    is_eager = not torch.compiler.is_compiling() and not torch._C._are_functorch_transforms_active()
    if not (is_eager and x.requires_grad and all(map(is_plain_linear, layers))):
        return [layer(x) for layer in layers]
    parameters: list[Any] = [layer.weight for layer in layers] + [layer.bias for layer in layers]
    return _apply(*autocast(x, *parameters))
