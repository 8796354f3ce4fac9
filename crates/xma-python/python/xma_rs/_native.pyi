from collections.abc import Callable
from os import PathLike
from typing import TypeAlias

from torch import Tensor

VERSION: str
CHECKPOINT_INTERVAL: int

class Queue:
    def __init__(self, backend: str, index: int, raw_stream: int, allocate: Callable[[int], Tensor]) -> None: ...
    def poll(self) -> None: ...

def add_library_directory(path: PathLike[str]) -> None: ...

# Each takes a queue, then inputs, outputs and options as src/ops.rs lists them.
_Pass: TypeAlias = Callable[..., None]

cross_entropy: _Pass
cross_entropy_backward: _Pass
fused_linear_cross_entropy: _Pass
fused_linear_cross_entropy_backward: _Pass
m2rnn: _Pass
m2rnn_backward: _Pass
rmsnorm: _Pass
rmsnorm_backward: _Pass
swiglu: _Pass
swiglu_backward: _Pass
swiglu_packed: _Pass
swiglu_packed_backward: _Pass
