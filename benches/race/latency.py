"""Host time per call beside upstream's Triton path and eager PyTorch, and our first call with a cold cache.

    python3 latency.py LATENCY.jsonl [OP ...]

Host time is the median over 51 bursts of calls on small tensors, queued without a wait. The first call is timed in a
new process that has started CUDA, to the end of forward and then of backward. Exits 1 if we are slower on the host
than upstream, or take over 1.5 times as long as PyTorch, or a first call takes 3 s.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import cases
import torch
from machine import Step, card, host_seconds, require_device, synchronize
from race import described, in_parallel, is_racing, prepare_peers, step_of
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
    "rnn": lambda: cases.rnn(1, 16, 85, 16),
    "gru": lambda: cases.gru(1, 16, 85, 16),
    "linear_attention": lambda: cases.linear_attention(1, 16, 16, 128),
    "softmax": lambda: cases.softmax(64, 4096),
    "p_norm": lambda: cases.p_norm(64, 4096),
    "continuous_count": lambda: cases.continuous_count(4096, 256),
    "pack_sequence": lambda: cases.pack_sequence(4, 16, 4096),
}
# Few enough that the driver's queue never fills and blocks the host.
BURST = 20
ROUNDS = 51
FIRST_CALL_LIMIT_SECONDS = 3
# The most host time that we may take, over each peer's.
LIMITS = {"upstream": 1.0, "eager": 1.5}


def small(op: str) -> cases.Race:
    """Where we have two forms of an op, this takes the one with upstream's interface."""
    race = fresh(SMALL[op])
    race.contestants["ours"], race.with_gradients = (
        race.contestants.get("ours_two_passes", race.contestants["ours"]),
        (),
    )
    return race


def burst_microseconds(step: Step) -> float:
    synchronize()
    return 1e6 * sum(host_seconds(step) for _ in range(BURST)) / BURST


def host_times(op: str) -> list[Row]:
    prepare_peers()
    race, rows = small(op), []
    for which in race.passes:
        running: list[tuple[Row, Step]] = []
        for who in (who for who in ("ours", *LIMITS) if who in race.contestants and is_racing(who)):
            row: Row = {"card": card(), "case": op, "pass": which, "who": who}
            rows.append(row)
            try:
                step = step_of(race, who, which == "train")
                burst_microseconds(step)
                running.append((row, step))
            except Exception as error:
                row["error"] = described(error)
        # The contestants take turns, since a host's speed drifts by more than they differ.
        rounds = [[burst_microseconds(step) for _, step in running] for _ in range(ROUNDS)]
        for (row, _), times in zip(running, zip(*rounds)):
            row["host_us"] = round(statistics.median(times), 1)
    return rows


def first_call(op: str) -> Row:
    """The import, and PyTorch's own first use of the GPU and of autograd, are not counted."""
    __import__("xma_rs")
    race, x = small(op), cases.rand(8)
    torch.autograd.grad(x * 2, x, torch.ones_like(x))
    synchronize()
    start = time.perf_counter()
    outputs = outputs_of(race.contestants["ours"])
    synchronize()
    row: Row = {"card": card(), "case": op, "pass": "first", "who": "ours"}
    row["forward_s"] = round(time.perf_counter() - start, 2)
    if race.inputs:
        seeds, start = seeds_for(outputs), time.perf_counter()
        torch.autograd.grad(outputs, race.inputs, seeds)
        synchronize()
        row["backward_s"] = round(time.perf_counter() - start, 2)
    return row


def cold_first_call(op: str) -> Row:
    """NVRTC and the driver have a cache of their own, which is turned off too."""
    with tempfile.TemporaryDirectory() as empty:
        cold = {"XMA_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_environment, (cold,)) as pool:
            try:
                return pool.submit(first_call, op).result()
            except Exception as error:
                return {"card": card(), "case": op, "pass": "first", "who": "ours", "error": described(error)}


def set_environment(variables: dict[str, str]) -> None:
    os.environ.update(variables)


def misses(rows: list[Row]) -> list[str]:
    found = []
    theirs = [row.get("host_us") for row in rows if row["who"] == "upstream"]
    for row in (row for row in rows if row["who"] == "ours"):
        peers = [peer for peer in rows if (peer["case"], peer["pass"]) == (row["case"], row["pass"])]
        limits = [
            LIMITS[peer["who"]] * peer["host_us"] for peer in peers if peer["who"] in LIMITS and "host_us" in peer
        ]
        too_slow = max(row.get("forward_s", 0), row.get("backward_s", 0)) >= FIRST_CALL_LIMIT_SECONDS
        if "error" in row or too_slow or any(row["host_us"] > limit for limit in limits):
            found.append(f"{row['case']} {row['pass']}")
    return found if any(theirs) or not theirs else [*found, "upstream did not run"]


def main() -> None:
    ops = sys.argv[2:] or list(SMALL)
    if len(sys.argv) < 2 or not set(ops) <= set(SMALL):
        sys.exit(f"{__doc__}\nThe ops: {', '.join(SMALL)}")
    require_device()
    if os.environ.get("RACE_PHASE") != "time":
        in_parallel(host_times, ops)
    rows = [row for op in ops for row in host_times(op)]
    # A compiler uses one core, and starting PyTorch for each op in turn would take minutes.
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as pool:
        rows += pool.map(cold_first_call, ops)
    for row in rows:
        append(Path(sys.argv[1]), row)
        print(*list(row.values())[1:])
    missed = misses(rows)
    sys.exit(f"missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
