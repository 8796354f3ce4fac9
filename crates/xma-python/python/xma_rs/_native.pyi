from collections.abc import Sequence
from typing import final

from torch import Tensor

VERSION: str

@final
class Pass:
    @property
    def arguments(self) -> list[tuple[str, str]]: ...
    @property
    def outputs(self) -> list[tuple[str, bool]]: ...
    @property
    def unread(self) -> list[tuple[str, str | None]]: ...
    def allocate(self, arguments: tuple[object, ...]) -> tuple[Tensor | None, ...]: ...
    def run(self, arguments: tuple[object, ...]) -> tuple[Tensor | None, ...]: ...

def check() -> None: ...
def passes(op: str) -> tuple[Pass, Pass | None]: ...
def quantize(weight: Tensor, tiles: Tensor, mode: str) -> None: ...
def quantized_layout(mode: str, outputs: int, inputs: int) -> tuple[str, int, list[int]]: ...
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
