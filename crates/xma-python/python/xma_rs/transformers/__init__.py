"""Puts a model of Hugging Face's transformers on our kernels."""

import copy
import sys
from collections import Counter
from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from . import _attention, _experts
from ._architectures import ARCHITECTURES
from ._batch import NAME, Backbone
from ._loss import CausalLM
from ._replacement import Replacement, replace, replacement_of

__all__ = ["apply", "summary"]

_Model = TypeVar("_Model", bound=nn.Module)

_attention.register()
_experts.register()


def apply(model: _Model, *, fused_loss: bool = True, verbose: bool = True) -> _Model:
    """Changes `model` in place, prints its `summary`, and returns it. It may be wrapped, as by PEFT.

    Its parameters and state dict stay as they are, and so do other models. With `fused_loss`, a call with labels in
    training mode returns no logits. A model that is refused is not changed.
    """
    pretrained, replacements = _architecture(model)
    plan = []
    for path, module in pretrained.named_modules():
        replacement = _planned(module, replacements)
        if replacement is None or (isinstance(replacement, CausalLM) and not fused_loss):
            continue
        obstacle = replacement.obstacle(module)
        if obstacle is None:
            plan.append((module, replacement))
        elif replacement.is_essential:
            raise ValueError(f"xma_rs.transformers.apply: `{path or 'model'}` cannot be replaced: {obstacle}")

    # `from_pretrained` turns these on, and each `train()` or `eval()` would then put them over our forwards.
    if getattr(pretrained, "use_kernels", False):
        pretrained.use_kernels = False
    # Models that were built from one config share it, and it names their attention.
    copies: dict[int, object] = {}
    copy.deepcopy(pretrained.config, copies)
    for module in pretrained.modules():
        if id(getattr(module, "config", None)) in copies:
            module.config = copies[id(module.config)]
    for module, replacement in plan:
        replace(module, replacement)
        if isinstance(replacement, Backbone):
            module.config._attn_implementation = NAME
        elif isinstance(replacement, _experts.Experts):
            module.config._experts_implementation = NAME
    if verbose:
        print(summary(model), file=sys.stderr)
    return model


def summary(model: nn.Module) -> str:
    """Says which of the model's modules run on our kernels, and which are left to PyTorch."""
    pretrained, replacements = _architecture(model)
    replaced: Counter[str] = Counter()
    left: Counter[str] = Counter()
    for module in pretrained.modules():
        name, replacement, planned = type(module).__name__, replacement_of(module), _planned(module, replacements)
        if replacement is not None:
            replaced[f"{name}: {replacement.does}"] += 1
            continue
        if planned is not None:
            left[f"{name} ({planned.obstacle(module) or 'not asked for'})"] += 1
        elif not any(True for _ in module.children()) and [*module.parameters(), *module.buffers()]:
            left[name] += 1
    lines = [f"xma_rs replaced in {type(pretrained).__name__}:"]
    lines += [f"  {count:4} × {entry}" for entry, count in replaced.items()]
    lines += ["and left these, whose weights a replaced module may still use:"]
    lines += [f"  {count:4} × {entry}" for entry, count in left.items()]
    return "\n".join(lines)


def _architecture(model: nn.Module) -> tuple[PreTrainedModel, dict[str, Replacement]]:
    """The model inside any wrappers, and what replaces each class of its modules."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    pretrained = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if pretrained is None:
        raise TypeError(f"xma_rs.transformers.apply: `model` is a {type(model).__name__}; expected a PreTrainedModel")
    for kind in type(pretrained).__mro__:
        folder = kind.__module__.removeprefix("transformers.models.").partition(".")[0]
        if _is_of_transformers(kind) and folder in ARCHITECTURES:
            return pretrained, ARCHITECTURES[folder]
    given = f"{type(pretrained).__module__}.{type(pretrained).__name__}"
    raise ValueError(
        f"xma_rs.transformers.apply: `model` is a {given}; expected transformers' own {', '.join(ARCHITECTURES)}"
    )


def _is_of_transformers(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


def _planned(module: nn.Module, replacements: dict[str, Replacement]) -> Replacement | None:
    """Wrappers such as FSDP's are subclasses, so the bases count too."""
    known = (kind for kind in type(module).__mro__ if _is_of_transformers(kind) and kind.__name__ in replacements)
    return next((replacements[kind.__name__] for kind in known), None)
