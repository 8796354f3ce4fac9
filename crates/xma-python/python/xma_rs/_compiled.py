"""`torch.func` inside `torch.compile`. This is imported only there, since importing the compiler takes seconds."""

from typing import Any

import torch

from ._custom_op import REGISTERED, Outputs


def transformed(op: str, *arguments: Any) -> Outputs:
    return REGISTERED[op].transformed(*arguments)


# The compiler's front end cannot follow an autograd function through a transform. Its later stages can.
torch.compiler.allow_in_graph(transformed)
