"""Host time per call beside upstream's Triton path, and our first call with a cold cache.

    python3 latency.py LATENCY.jsonl [OP ...]

Host time is the median over 15 bursts of calls on small tensors, queued without a wait. The first call is timed in a
new process that has started CUDA, to the end of forward and then of backward. Exits 1 if we are slower on the host
than upstream, or a first call takes 3 s.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cases
import torch
from race import Step, described, in_parallel, prepare_peers, step_of
from runs import Row, append
from verify import fresh, outputs_of, seeds_for

# The race's widths, with few rows. The losses have fewer classes too, so that the device keeps up with the host.
SMALL: dict[str, Callable[[], cases.Race]] = {
    "rmsnorm": lambda: cases.rmsnorm(64, 4096),
    "residual_rmsnorm": lambda: cases.residual_rmsnorm(64, 4096),
    "swiglu": lambda: cases.swiglu(16, 14336),
    "swiglu_packed": lambda: cases.swiglu_packed(16, 28672),
    "cross_entropy": lambda: cases.cross_entropy(16, 8192),
    # With as many classes as columns, upstream too takes the rows in one chunk.
    "linear_cross_entropy": lambda: cases.linear_cross_entropy(64, 1024, 1024),
    "m2rnn": lambda: cases.m2rnn(1, 16, 1, 84, 64, 16),
}
# Few enough that the driver's queue never fills and blocks the host.
BURST = 20
FIRST_CALL_LIMIT_SECONDS = 3


def host_microseconds(step: Step) -> float:
    def burst() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(BURST):
            step()
        return (time.perf_counter() - start) / BURST

    burst()
    return round(1e6 * statistics.median(burst() for _ in range(15)), 1)


def host_times(op: str) -> list[Row]:
    prepare_peers()
    race, rows = fresh(SMALL[op]), []
    for which in race.passes:
        for who in "ours", "upstream":
            row: Row = {"card": torch.cuda.get_device_name(), "case": op, "pass": which, "who": who}
            try:
                row["host_us"] = host_microseconds(step_of(race, who, which == "train"))
            except Exception as error:
                row["error"] = described(error)
            rows.append(row)
    return rows


def first_call(op: str) -> Row:
    """The import, and PyTorch's own first use of the GPU and of autograd, are not counted."""
    __import__("xma_rs")
    race = fresh(SMALL[op])
    torch.autograd.grad(race.inputs[0] * 2, race.inputs[0], torch.ones_like(race.inputs[0]))
    torch.cuda.synchronize()
    start = time.perf_counter()
    outputs = outputs_of(race.contestants["ours"])
    torch.cuda.synchronize()
    forward, seeds = time.perf_counter() - start, seeds_for(outputs)
    start = time.perf_counter()
    torch.autograd.grad(outputs, race.inputs, seeds)
    torch.cuda.synchronize()
    row: Row = {"card": torch.cuda.get_device_name(), "case": op, "pass": "first", "who": "ours"}
    return row | {"forward_s": round(forward, 2), "backward_s": round(time.perf_counter() - start, 2)}


def cold_first_call(op: str) -> Row:
    """NVRTC and the driver have a cache of their own, which is turned off too."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(XMA_CACHE_DIR=empty, CUDA_CACHE_DISABLE="1")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(first_call, op).result()


def misses(rows: list[Row]) -> list[str]:
    found = []
    theirs = {(row["case"], row["pass"]): row.get("host_us") for row in rows if row["who"] == "upstream"}
    for row in (row for row in rows if row["who"] == "ours"):
        limit = theirs.get((row["case"], row["pass"]))
        too_slow = max(row.get("forward_s", 0), row.get("backward_s", 0)) >= FIRST_CALL_LIMIT_SECONDS
        if "error" in row or too_slow or (limit and row["host_us"] > limit):
            found.append(f"{row['case']} {row['pass']}")
    return found if any(theirs.values()) else [*found, "upstream did not run"]


def main() -> None:
    ops = sys.argv[2:] or list(SMALL)
    if len(sys.argv) < 2 or not set(ops) <= set(SMALL):
        sys.exit(f"{__doc__}\nThe ops: {', '.join(SMALL)}")
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU, and this PyTorch sees none")
    in_parallel(host_times, ops)
    rows = []
    # Cold calls come last, since they change the environment.
    for measure in host_times, lambda op: [cold_first_call(op)]:
        for row in (row for op in ops for row in measure(op)):
            rows.append(row)
            append(Path(sys.argv[1]), row)
            print(*list(row.values())[1:], flush=True)
    missed = misses(rows)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
