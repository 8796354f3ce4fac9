"""Checks our result against a peer's, so that a wrong kernel cannot post a time."""

import math
from collections.abc import Callable, Collection, Sequence

import torch
from cases import Contestant, Race
from runs import is_ours
from torch import Tensor

# ‖ours - theirs‖ / ‖theirs‖ of each output and gradient: the project's bound for bf16.
TOLERANCE = 2e-2
JUDGE = "plain"


class WrongResult(Exception):
    pass


def fresh(build: Callable[[], Race]) -> Race:
    """The same inputs each time, in memory of their own: some peers overwrite theirs."""
    torch.manual_seed(0)
    return build()


def outputs_of(contestant: Contestant) -> tuple[Tensor, ...]:
    result = contestant()
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def seeds_for(outputs: Sequence[Tensor]) -> list[Tensor]:
    torch.manual_seed(1)
    return [torch.randn(y.shape, device=y.device).to(y.dtype) if y.ndim else torch.ones_like(y) for y in outputs]


def results(build: Callable[[], Race], who: str, training: bool) -> list[Tensor]:
    race = fresh(build)
    with torch.set_grad_enabled(training):
        outputs = outputs_of(race.judge if who == JUDGE and race.judge else race.contestants[who])
    if who in race.with_gradients:
        return list(outputs)
    # A peer's backward may overwrite its outputs too.
    kept = [y.detach().clone() for y in outputs]
    return kept + list(torch.autograd.grad(outputs, race.inputs, seeds_for(outputs)) if training else ())


def difference(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> float:
    if [t.shape for t in ours] != [t.shape for t in theirs]:
        return math.inf
    worst = 0.0
    for mine, other in zip(ours, theirs):
        if not mine.is_floating_point() and not torch.equal(mine.long(), other.long()):
            return math.inf
        parts = zip(mine.flatten().split(2**26), other.flatten().split(2**26))
        squares = [[(a.double() - b).square().sum(), b.double().square().sum()] for a, b in parts]
        error, size = (math.sqrt(sum(map(float, column))) for column in zip(*squares))
        relative = error / size if size else math.inf if error else 0.0
        worst = max(worst, math.inf if math.isnan(relative) else relative)
    return worst


def verify(
    build: Callable[[], Race], training: bool, racing: Collection[str], form: str = "ours"
) -> dict[str, str | float]:
    """The first peer that agrees with us, and how closely. Those that are `racing` have compiled, so they go first."""
    race = fresh(build)
    peers = sorted((who for who in race.contestants if not is_ours(who)), key=lambda who: who != "eager")
    judges = [who for who in peers if who in racing] + [JUDGE] * bool(race.judge)
    judges += [who for who in peers if who not in racing]
    del race
    ours, verdicts = results(build, form, training), []
    for who in judges:
        try:
            distance = difference(ours, results(build, who, training))
        except Exception as error:
            verdicts.append(f"{who} did not run ({type(error).__name__})")
            continue
        if distance <= TOLERANCE:
            return {"agrees_with": who, "difference": float(f"{distance:.2g}")}
        verdicts.append(f"{who} differs by {distance:.2g}")
    raise WrongResult(", ".join(verdicts) or "there is no peer")
