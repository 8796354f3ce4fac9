from collections.abc import Callable, Mapping, Sequence
from typing import Any, final

from torch import Tensor, dtype

NEEDS_DISPATCHER: int
NEEDS_GRADIENTS: int
VERSION: str

@final
class Pass:
    @property
    def arguments(self) -> list[tuple[str, str]]: ...
    @property
    def outputs(self) -> list[tuple[str, bool]]: ...
    def allocate(self, arguments: tuple[object, ...]) -> tuple[Tensor | None, ...]: ...
    def run(self, arguments: tuple[object, ...]) -> tuple[Tensor | None, ...]: ...

@final
class Gradients:
    def __new__(
        cls,
        forward: Pass,
        backward: Pass,
        call: Callable[[tuple[Any, ...]], tuple[Tensor | None, ...]],
        call_again: Callable[..., tuple[Tensor | None, ...]],
        *,
        saved: Mapping[str, str | None] = ...,
        flags: Sequence[str] = ...,
        results: Mapping[str, str] = ...,
        constants: int | None = None,
        instead: Callable[[tuple[Any, ...]], tuple[Tensor | None, ...]] | None = None,
    ) -> Gradients: ...
    def save(
        self, ctx: object, inputs: tuple[object, ...], outputs: tuple[Tensor | None, ...], dtype: dtype | None = None
    ) -> int: ...

def check() -> None: ...
def needs(arguments: tuple[object, ...], numbers: int) -> int: ...
def passes(op: str) -> tuple[Pass, Pass | None]: ...
def quantize(weight: Tensor, tiles: Tensor, mode: str) -> None: ...
def quantized_layout(mode: str, outputs: int, inputs: int) -> tuple[str, int, list[int]]: ...
def record(
    apply: Callable[..., object],
    save: Callable[[Any, tuple[Any, ...], tuple[Any, ...]], int],
    arguments: tuple[object, ...],
    outputs: tuple[Tensor | None, ...],
) -> tuple[Tensor | None, ...]: ...
def recorded_forward(ctx: object, *shown: object) -> tuple[Tensor | None, ...]: ...
def run_backward(ctx: object, *incoming: Tensor | None) -> tuple[Tensor | None, ...]: ...
def sgd(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    velocities: Sequence[Tensor],
    is_first_step: bool,
    settings: tuple[float, float, float, float, bool, bool],
) -> None: ...
def adamw(
    weights: Sequence[Tensor],
    gradients: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    step: int,
    settings: tuple[float, float, float, float, float],
) -> None: ...
