"""Time every contestant of the cases named by prefix, side by side on one GPU.

    python3 race.py RUN.jsonl [PREFIX ...]

First the cases compile in parallel, which fills the compilers' caches; then one process tunes the peers for each case,
checks our results and times the contestants alone. A figure is the median device time of 11 runs, each with a cold L2
cache and queued behind a spin, so that Python's overhead does not count. Each row is appended to RUN.jsonl as soon as
it is known. Exits 1 if a row of ours has no time, unless that is for want of the op.

RACE_ONLY=ours,eager limits the contestants. RACE_PHASE=warm only fills the caches, and RACE_PHASE=time skips that.
RACE_REHEARSAL=1 runs tiny shapes on the CPU. The sweep runs only if a prefix names it.
"""

import contextlib
import functools
import gc
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import attention_cases  # noqa: F401 (it adds to CASES)
import gated_cases  # noqa: F401
import model_cases  # noqa: F401
import norm_cases  # noqa: F401
import step_cases  # noqa: F401
import torch
from cases import CASES, Race
from machine import SPIN_CYCLES, Step, card, device_ms, peak_mib, require_device
from runs import Row, append, is_ours
from verify import fresh, outputs_of, seeds_for, verify

Job = TypeVar("Job")

# A choice kept on disk may have been made at another shape, or while other processes shared the GPU.
os.environ |= {"TRITON_CACHE_AUTOTUNING": "0", "FLA_CACHE_RESULTS": "0"}


def autotuner_bench(step: Step, quantiles: Sequence[float] | None = None, **_: object) -> float | list[float]:
    step()
    milliseconds = device_ms(step, runs=1, spin=SPIN_CYCLES // 10)
    # One run tells long kernels apart, and a poor choice for a recurrence takes up to a second.
    if milliseconds < 2:
        milliseconds = min(milliseconds, device_ms(step, runs=3, spin=SPIN_CYCLES // 10))
    return [milliseconds] * len(quantiles) if quantiles else milliseconds


def with_enough_warps(autotune: Callable[..., Any], configs: Sequence[Any], *arguments: Any, **options: Any) -> Any:
    """A wide state on one or two warps takes minutes to compile, so RACE_LEAST_WARPS can leave those out."""
    least = int(os.environ.get("RACE_LEAST_WARPS", "1"))
    return autotune([config for config in configs if config.num_warps >= least] or configs, *arguments, **options)


def prepare_peers() -> None:
    """Has the peers tune afresh: their keys leave out the batch, so one case's choice would be used for the next."""
    with contextlib.suppress(ImportError):
        import triton.testing

        triton.testing.do_bench = autotuner_bench
        triton.autotune = functools.partial(with_enough_warps, triton.runtime.autotune)
        for tuner in gc.get_objects():
            if issubclass(type(tuner), triton.runtime.Autotuner):
                tuner.cache.clear()
    torch.compiler.reset()


def in_parallel(work: Callable[[Job], object], jobs: Sequence[Job]) -> None:
    """A process for each job, to fill the caches on disk. One that dies only leaves its work to be done later."""
    for variable in "OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS":
        os.environ.setdefault(variable, "1")

    def in_a_process(job: Job) -> None:
        process = multiprocessing.get_context("spawn").Process(target=work, args=(job,))
        process.start()
        process.join()

    with ThreadPoolExecutor(max(1, min(14, (os.cpu_count() or 1) - 2))) as pool:
        list(pool.map(in_a_process, jobs))


def step_of(race: Race, who: str, training: bool) -> Step:
    contestant = race.contestants[who]
    if not training or who in race.with_gradients:
        return torch.no_grad()(contestant)
    seeds = seeds_for(outputs_of(contestant))
    return lambda: torch.autograd.grad(outputs_of(contestant), race.inputs, seeds)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:300]


def is_racing(who: str) -> bool:
    only = os.environ.get("RACE_ONLY")
    return not only or ("ours" if is_ours(who) else who) in only.split(",")


def warm(job: tuple[str, bool]) -> None:
    """Compiles upstream, which takes the longest, or else the others. A failure is reported when it is timed."""
    name, is_upstream = job
    prepare_peers()
    race = fresh(CASES[name])
    for who in filter(is_racing, race.contestants):
        for which in race.passes_of(who) if who != "eager" and (who == "upstream") == is_upstream else ():
            with contextlib.suppress(Exception):
                step_of(race, who, which == "train")()
            torch.cuda.empty_cache()


def run_case(name: str, log: Path) -> bool:
    """Returns whether every row of ours that has an op has a time."""
    prepare_peers()
    race, is_whole = fresh(CASES[name]), True
    racing = list(filter(is_racing, race.contestants))
    for who in racing:
        for which in race.passes_of(who):
            training = which == "train"
            row: Row = {"card": card(), "case": name, "pass": which, "who": who}
            row |= {"bytes": race.bytes[training], "flops": race.flops[training]}
            try:
                if is_ours(who):
                    row |= verify(CASES[name], training, racing, who)
                    torch.cuda.empty_cache()
                step = step_of(race, who, training)
                step()
                row |= {"peak_mib": peak_mib(step), "ms": round(device_ms(step), 4)}
                del step
            except Exception as error:
                row["error"] = described(error)
                is_whole &= not is_ours(who) or str(error).startswith("module 'xma_rs.functional' has no attribute")
            torch.cuda.empty_cache()
            append(log, row)
            print(name, which, who, row.get("error") or row["ms"], flush=True)
    return is_whole


def main() -> None:
    names = [name for name in CASES if name.startswith(tuple(sys.argv[2:]))]
    names = names if sys.argv[2:] else [name for name in CASES if not name.startswith("sweep/")]
    phase = os.environ.get("RACE_PHASE")
    if len(sys.argv) < 2 or not names or phase not in (None, "warm", "time"):
        sys.exit(f"{__doc__}\nThe cases: {', '.join(CASES)}")
    require_device()
    if phase != "time":
        kinds = [True, False] if is_racing("upstream") else [False]
        compiling = [name for name in reversed(names) if not name.startswith("ceiling/")]
        in_parallel(warm, [(name, is_upstream) for is_upstream in kinds for name in compiling])
    failed = [] if phase == "warm" else [name for name in names if not run_case(name, Path(sys.argv[1]))]
    sys.exit(f"ours failed in {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
