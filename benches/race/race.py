"""Time every contestant of the cases named by prefix, side by side on one GPU.

    python3 race.py RUN.jsonl [PREFIX ...]      RACE_ONLY=ours,eager limits the contestants

First the cases compile and autotune in parallel, which fills the compilers' caches; then one process checks our
results and times the contestants alone. A figure is the median device time of 11 runs, each with a cold L2 cache and
queued behind a spin, so that Python's overhead does not count. Each row is appended to RUN.jsonl as soon as it is
known. Exits 1 if a row of ours has no time, unless that is for want of the op.
"""

import fcntl
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from cases import CASES, Race
from runs import Row, append
from verify import fresh, outputs_of, seeds_for, verify

SPIN_CYCLES = 12_000_000

Step = Callable[[], object]


def device_ms(step: Step, runs: int, spin: int) -> float:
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


def autotuner_bench(step: Step, quantiles: Sequence[float] | None = None, **_: object) -> float | list[float]:
    step()
    milliseconds = device_ms(step, runs=3, spin=SPIN_CYCLES // 10)
    return [milliseconds] * len(quantiles) if quantiles else milliseconds


def prepare_peers() -> None:
    """The autotuners of several processes take turns at the GPU."""
    import triton.testing

    triton.testing.do_bench = autotuner_bench
    torch.compiler.reset()


def in_parallel(work: Callable[[str], object], names: Sequence[str]) -> None:
    """A process for each name, to fill the caches on disk. One that dies only leaves its work to be done later."""
    for variable in "OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS", "TRITON_CACHE_AUTOTUNING":
        os.environ.setdefault(variable, "1")

    def in_a_process(name: str) -> None:
        process = multiprocessing.get_context("spawn").Process(target=work, args=(name,))
        process.start()
        process.join()

    with ThreadPoolExecutor(max(1, min(14, (os.cpu_count() or 1) - 2))) as pool:
        list(pool.map(in_a_process, reversed(names)))


def step_of(race: Race, who: str, training: bool) -> Step:
    contestant = race.contestants[who]
    if not training:
        return torch.no_grad()(contestant)
    seeds = seeds_for(outputs_of(contestant))
    return lambda: torch.autograd.grad(outputs_of(contestant), race.inputs, seeds)


def measure(step: Step) -> Row:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step()
    peak = torch.cuda.max_memory_allocated() - before
    return {"ms": round(device_ms(step, runs=11, spin=SPIN_CYCLES), 4), "peak_mib": peak >> 20}


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]


def run_case(name: str, log: Path | None = None) -> bool:
    """Without a log, only compiles. Returns whether every row of ours that has an op has a time."""
    prepare_peers()
    race, is_whole = fresh(CASES[name]), True
    only = os.environ.get("RACE_ONLY")
    racing = [who for who in race.contestants if not only or who in only.split(",")]
    for who in racing:
        for which in race.passes:
            training = which == "train"
            row: Row = {"card": torch.cuda.get_device_name(), "case": name, "pass": which, "who": who}
            row |= {"bytes": race.bytes[training], "flops": race.flops[training]}
            try:
                if log and who == "ours":
                    row |= verify(CASES[name], training, racing)
                    torch.cuda.empty_cache()
                step = step_of(race, who, training)
                step()
                row |= measure(step) if log else {}
                del step
            except Exception as error:
                row["error"] = described(error)
                is_whole &= who != "ours" or isinstance(error, NotImplementedError | AttributeError)
            torch.cuda.empty_cache()
            if log:
                append(log, row)
                print(name, which, who, row.get("ms") or row["error"], flush=True)
    return is_whole


def main() -> None:
    names = [name for name in CASES if name.startswith(tuple(sys.argv[2:] or [""]))]
    if len(sys.argv) < 2 or not names:
        sys.exit(f"{__doc__}\nThe cases: {', '.join(CASES)}")
    if not torch.cuda.is_available():
        sys.exit("the race needs a GPU, and this PyTorch sees none")
    in_parallel(run_case, names)
    failed = [name for name in names if not run_case(name, Path(sys.argv[1]))]
    sys.exit(f"ours failed in {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
