"""Clocks and memory meters for the device that the cases are on."""

import fcntl
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cases
import torch

SPIN_CYCLES = 12_000_000

Step = Callable[[], object]


def on_a_gpu() -> bool:
    return cases.DEVICE == "cuda"


def require_device() -> None:
    if on_a_gpu() and not torch.cuda.is_available():
        sys.exit("this needs a GPU, and this PyTorch sees none; RACE_REHEARSAL=1 runs tiny shapes on the CPU")


def card() -> str:
    return torch.cuda.get_device_name() if on_a_gpu() else "a rehearsal on the CPU"


def synchronize() -> None:
    if on_a_gpu():
        torch.cuda.synchronize()


def host_seconds(step: Step) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def device_ms(step: Step, runs: int = 11, spin: int = SPIN_CYCLES) -> float:
    if not on_a_gpu():
        return 1e3 * statistics.median(host_seconds(step) for _ in range(runs))
    flush = torch.empty(2**27, dtype=torch.int8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(runs)]
    with open(Path(tempfile.gettempdir(), "race.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for start, end in events:
            flush.zero_()
            torch.cuda._sleep(spin)
            start.record()
            step()
            end.record()
        torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events))


def peak_mib(step: Step) -> int:
    """What `step` adds to the GPU's memory at the most. PyTorch keeps no such count for the CPU."""
    if not on_a_gpu():
        step()
        return 0
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    return (torch.cuda.max_memory_allocated() - before) >> 20
