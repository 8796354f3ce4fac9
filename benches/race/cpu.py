"""Time `xma_rs` on the CPU, beside PyTorch's eager row ops, and the PyTorch recurrences of upstream and transformers.

    python3 cpu.py [--rounds N] [--growth] [--one-thread] [PREFIX ...]

The cases are the GPU race's, with fewer rows or shorter sequences. Contestants take turns, and a figure is the least
time of its rounds. Prints Markdown tables, and exits 1 if a target is missed.
"""

import argparse
import inspect
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module as lib
from importlib.util import find_spec
from typing import Any

import cases
import gated_cases
import torch
from machine import Step
from race import step_of
from torch import Tensor
from verify import TOLERANCE, WrongResult, difference, fresh, results

TENSOR_BYTES = 64 << 20
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# Both sides round, so in f32 this is a few times the bound on our distance from f64.
TOLERANCES = {"f32": 1e-4, "bf16": TOLERANCE}

ROW_OPS: tuple[str, ...] = (
    "rmsnorm",
    "residual_rmsnorm",
    "softmax",
    "cross_entropy",
    "swiglu",
    "swiglu_packed",
    "p_norm",
)
ROW_OPS += ("continuous_count", "pack_sequence")
RECURRENCES = ("rnn", "gru", "m2rnn", "linear_attention")
# Upstream's backward takes time and memory that grow with the square of the length, so a short one favours it.
LENGTH = 32
GATED = ("gated_delta_rule", "mamba2")
# One sequence of this many times `LENGTH`: four of transformers' longest chunks.
GATED_LENGTHS = 32
# Short steps get more rounds, since one disturbance can span several.
LEAST_SECONDS = 1.0

ROW_MEAN_TARGET = 1.5
ROW_LEAST_TARGET = 0.9
RECURRENCE_TARGET = 5.0
GATED_TARGET = 5.0
GROWTH = 10
GROWTH_LENGTH = 256
# Linear, with room for caches that hold a share of the smaller input.
GROWTH_TARGET = 1.5 * GROWTH


def transformers_scans(op: str, inputs: Sequence[Tensor]) -> dict[str, cases.Contestant]:
    """What transformers runs without a kernel package. Mamba-2 has the chunks of Nemotron-H and of Granite 4."""

    def gated_delta_rule() -> Any:
        scan = lib("transformers.models.qwen3_5.modeling_qwen3_5").torch_chunk_gated_delta_rule
        return inspect.unwrap(scan)(*inputs, use_qk_l2norm_in_kernel=True)[0]

    def mamba2(chunk: int) -> Any:
        scan = lib("transformers.models.mamba2.modeling_mamba2").mamba2_chunk_scan
        *tokens, d, dt_bias = inputs
        return inspect.unwrap(scan)(*tokens, chunk, d, dt_bias, dt_softplus=True).to(tokens[0].dtype)

    if op == "mamba2":
        return {f"transformers_{chunk}": partial(mamba2, chunk) for chunk in (128, 256)}
    return {"transformers": gated_delta_rule}


@dataclass(frozen=True)
class Case:
    op: str
    sizes: tuple[int, ...]
    dtype: str

    def build(self) -> cases.Race:
        cases.DEVICE, cases.DTYPE = "cpu", DTYPES[self.dtype]
        race: cases.Race = getattr(gated_cases if self.op in GATED else cases, self.op)(*self.sizes)
        if self.op in GATED:
            race.contestants |= transformers_scans(self.op, race.inputs)
        return race

    def cut(self, tensor_bytes: int, length: int) -> "Case":
        """Widths and heads stay."""
        first, second, *rest = self.sizes
        elements = tensor_bytes // DTYPES[self.dtype].itemsize
        if self.op in RECURRENCES:
            second = length
        elif self.op in GATED:
            first, second = 1, GATED_LENGTHS * length
        elif self.op == "continuous_count":
            first = tensor_bytes // torch.int32.itemsize
        elif self.op == "pack_sequence":
            second = max(2, elements // (first * rest[0]))
        else:
            first = max(1, elements // second)
        return Case(self.op, (first, second, *rest), self.dtype)

    def peers(self) -> list[str]:
        if self.op in GATED:
            return list(transformers_scans(self.op, [])) if find_spec("transformers") else []
        wanted = ["upstream"] * bool(find_spec("xma")) if self.op in RECURRENCES else ["eager", "eager_bf16"]
        return [who for who in wanted if who in self.cut(1, 1).build().contestants]

    def cells(self, which: str) -> str:
        return f"| {self.op} | {'×'.join(map(str, self.sizes))} | {self.dtype} | {which} |"


def all_cases(prefixes: Sequence[str]) -> list[Case]:
    """At the GPU's sizes. Counting has no float dtype, and the recurrences race in f32 alone."""
    found = []
    for name, build in cases.CASES.items():
        op = name.partition("/")[0]
        is_variant = build.keywords.get("packed") or "/f32_" in name
        if op in ROW_OPS + RECURRENCES + GATED and name.startswith(tuple(prefixes or [""])) and not is_variant:
            dtypes = ["f32"] if op in (*RECURRENCES, "continuous_count") else DTYPES
            found += [Case(op, build.args, dtype) for dtype in dtypes]
    return found


def least_ms(steps: Sequence[Step], rounds: int) -> list[float]:
    # One thread's own processor time leaves out the time that other programs take.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    least, end = [math.inf] * len(steps), time.perf_counter() + LEAST_SECONDS
    while rounds > 0 or time.perf_counter() < end:
        rounds -= 1
        for index, step in enumerate(steps):
            start = clock()
            step()
            least[index] = min(least[index], 1e3 * (clock() - start))
    return least


def our_form(race: cases.Race) -> str:
    """Cross entropy races in the form that autograd runs, as its peer does."""
    return "ours_two_passes" if "ours_two_passes" in race.contestants else "ours"


def check(case: Case, form: str, peer: str, training: bool) -> None:
    distance = difference(results(case.build, form, training), results(case.build, peer, training))
    if not distance <= TOLERANCES[case.dtype]:
        raise WrongResult(f"{case}: {peer} differs by {distance:.2g}")


def speedups(case: Case, rounds: int) -> list[float]:
    """Ours against the fastest peer, in each pass."""
    race, peers, found = fresh(case.build), case.peers(), []
    if not peers:
        print(case.cells(""), "| the peer is not installed | |")
    for which in race.passes if peers else ():
        check(case, our_form(race), peers[0], which == "train")
        ours, *theirs = least_ms([step_of(race, who, which == "train") for who in [our_form(race), *peers]], rounds)
        found.append(min(theirs) / ours)
        print(case.cells(which), f"{ours:.2f} | {min(theirs):.2f} | {found[-1]:.2f}× |", flush=True)
    return found


def growth_of(case: Case, rounds: int) -> float:
    """How many times as long our last pass takes with `GROWTH` times the rows or tokens."""
    cuts = [case.cut(times * TENSOR_BYTES, times * GROWTH_LENGTH) for times in (1, GROWTH)]
    races = [fresh(cut.build) for cut in cuts]
    which = races[0].passes[-1]
    less, more = least_ms([step_of(race, our_form(race), which == "train") for race in races], rounds)
    print(cuts[0].cells(which), f"{less:.2f} | {more:.2f} | {more / less:.1f}× |", flush=True)
    return more / less


def verdicts(
    rows: Sequence[float], recurrences: Sequence[float], gated: Sequence[float], growth: Sequence[float]
) -> list[tuple[str, bool]]:
    """A line for each target that has figures, and whether it is met."""
    targets: list[tuple[str, Sequence[float], Callable[[Sequence[float]], float], float, float]] = [
        ("row ops, geometric mean", rows, statistics.geometric_mean, ROW_MEAN_TARGET, 1),
        ("row ops, least", rows, min, ROW_LEAST_TARGET, 1),
        ("recurrences, least", recurrences, min, RECURRENCE_TARGET, 1),
        ("gated recurrences in training, least", gated, min, GATED_TARGET, 1),
        (f"time at {GROWTH} times the rows, most", growth, max, GROWTH_TARGET, -1),
    ]
    return [
        (f"{name}: {summary(figures):.2f}× (target {target:g}×)", sign * summary(figures) >= sign * target)
        for name, figures, summary, target, sign in targets
        if figures
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefixes", nargs="*", metavar="PREFIX", help="only the cases whose names start with one")
    parser.add_argument("--rounds", type=int, default=5, help="the fewest runs of each contestant")
    parser.add_argument("--growth", action="store_true", help=f"time ours alone, at 1 and {GROWTH} times the rows")
    parser.add_argument("--one-thread", action="store_true", help="for a busy machine: counts processor time")
    arguments = parser.parse_args()
    if arguments.one_thread:
        torch.set_num_threads(1)
    chosen = all_cases(arguments.prefixes)
    if not chosen or arguments.rounds < 1:
        parser.error(f"nothing to run; the ops are {', '.join(dict.fromkeys(case.op for case in all_cases([])))}")
    # For a system on which we cannot share PyTorch's threads.
    os.environ["RAYON_NUM_THREADS"] = str(torch.get_num_threads())
    print(f"PyTorch {torch.__version__}, threads on each side: {torch.get_num_threads()}\n")
    columns = f"ms | ms at {GROWTH}× | growth" if arguments.growth else "ours, ms | peer, ms | speed-up"
    print(f"| op | sizes | dtype | pass | {columns} |\n| --- | --- | --- | --- | ---: | ---: | ---: |")
    rows: list[float] = []
    recurrences: list[float] = []
    gated: list[float] = []
    growth: list[float] = []
    for case in chosen:
        if arguments.growth:
            growth.append(growth_of(case, arguments.rounds))
        elif case.op in GATED:
            gated += speedups(case.cut(TENSOR_BYTES, LENGTH), arguments.rounds)[-1:]
        else:
            (recurrences if case.op in RECURRENCES else rows).extend(
                speedups(case.cut(TENSOR_BYTES, LENGTH), arguments.rounds)
            )
    judged = verdicts(rows, recurrences, gated, growth)
    print("", *(line + ("" if is_met else ": MISSED") for line, is_met in judged), sep="\n")
    sys.exit(0 if all(is_met for _, is_met in judged) else 1)


if __name__ == "__main__":
    main()
