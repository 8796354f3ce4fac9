"""When a fused op may read a module's parameters in place of calling it."""

from torch import Tensor, nn
from torch.nn.modules.module import (
    _global_backward_hooks,
    _global_backward_pre_hooks,
    _global_forward_hooks,
    _global_forward_pre_hooks,
)


def is_untouched(module: nn.Module) -> bool:
    """Anything that wraps or hooks a module must see it called."""
    hooks = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    of_all = _global_forward_pre_hooks, _global_forward_hooks, _global_backward_pre_hooks, _global_backward_hooks
    return "forward" not in vars(module) and not any(hooks) and not any(of_all)


def is_plain_linear(module: nn.Module) -> bool:
    """False for one that has an adapter, or is quantised or sharded."""
    return type(module) is nn.Linear and type(module.weight) in (nn.Parameter, Tensor) and is_untouched(module)
