from collections.abc import Callable
from os import PathLike
from typing import TypeAlias

from torch import Tensor

FP8_BLOCK: int
VERSION: str

class Queue:
    def __init__(self, backend: str, index: int, raw_stream: int, allocate: Callable[[int], Tensor]) -> None: ...
    def poll(self) -> None: ...

def add_library_directory(path: PathLike[str]) -> None: ...
def m2rnn_checkpoint_len(tokens: int, sequences: int, heads: int, key: int, value: int) -> int: ...

# Each takes a queue, then inputs, outputs and options as src/ops lists them.
_Pass: TypeAlias = Callable[..., None]

append_kv: _Pass
attention: _Pass
attention_backward: _Pass
attention_fp8: _Pass
causal_conv1d: _Pass
causal_conv1d_backward: _Pass
continuous_count: _Pass
cross_entropy: _Pass
cross_entropy_backward: _Pass
cross_entropy_in_place: _Pass
cross_entropy_one_pass: _Pass
down_projection: _Pass
down_projection_backward: _Pass
fused_linear_cross_entropy: _Pass
fused_linear_cross_entropy_backward: _Pass
gru: _Pass
gru_backward: _Pass
linear_attention: _Pass
linear_attention_backward: _Pass
m2rnn: _Pass
m2rnn_backward: _Pass
p_norm: _Pass
p_norm_backward: _Pass
pack_sequence: _Pass
paged_attention: _Pass
quantize_fp8: _Pass
rmsnorm: _Pass
rmsnorm_backward: _Pass
rnn: _Pass
rnn_backward: _Pass
rope: _Pass
route: _Pass
route_backward: _Pass
router_loss: _Pass
router_loss_backward: _Pass
sgd: _Pass
softmax: _Pass
softmax_backward: _Pass
sort_by_expert: _Pass
swiglu: _Pass
swiglu_backward: _Pass
swiglu_mlp: _Pass
swiglu_mlp_backward: _Pass
swiglu_packed: _Pass
swiglu_packed_backward: _Pass
unpack_sequence: _Pass
up_projection: _Pass
up_projection_backward: _Pass
