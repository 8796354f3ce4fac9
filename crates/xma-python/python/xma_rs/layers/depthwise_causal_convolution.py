"""The short convolution of the recurrent layers. Its weights load and save, but this release cannot run it."""

from torch import Tensor, nn

from .._arguments import no_kernel
from ..accelerator import KernelBackend

__all__ = ["DepthwiseCausalConvolution"]


class DepthwiseCausalConvolution(nn.Conv1d):
    """Mixes each channel of `[batch, length, hidden_size]` with its last `kernel_size - 1` values."""

    def __init__(self, hidden_size: int, kernel_size: int, activation_function: str | None, add_bias: bool) -> None:
        super().__init__(hidden_size, hidden_size, kernel_size, groups=hidden_size, bias=add_bias)
        self.activation = activation_function

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        input_state: Tensor | None = None,
        attention_mask: Tensor | None = None,
        output_state: bool = False,
        *,
        kernel_backend: KernelBackend | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        raise no_kernel("DepthwiseCausalConvolution")
