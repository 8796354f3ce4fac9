import importlib
import importlib.util
import random

import torch


def set_seed(seed: int) -> None:
    """Seeds Python, PyTorch on every device, and NumPy if it is installed."""
    torch.manual_seed(seed)
    random.seed(seed)
    if importlib.util.find_spec("numpy"):
        importlib.import_module("numpy.random").seed(seed)
