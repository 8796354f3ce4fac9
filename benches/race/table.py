"""Print a race's results as Markdown: python3 table.py RUN.jsonl ..."""

import sys
from collections import defaultdict
from pathlib import Path

from runs import MODEL, Row, Run, is_ours, load, timed


def heats(run: Run) -> dict[tuple[str, str], list[Row]]:
    """The contestants of each case and pass, fastest first."""
    grouped = defaultdict(list)
    for (case, which, _), row in sorted(timed(run).items()):
        if not case.startswith("ceiling/"):
            grouped[case, which].append(row)
    return {heat: sorted(rows, key=lambda row: row["ms"]) for heat, rows in grouped.items()}


def lead(ranked: list[Row]) -> tuple[float, str] | None:
    """The fastest peer's time over ours, and that peer."""
    ours = next((row for row in ranked if row["who"] == "ours"), None)
    peer = next((row for row in ranked if not is_ours(row["who"])), None)
    return (peer["ms"] / ours["ms"], peer["who"]) if ours and peer else None


def markdown(heading: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [heading, ["---"] * len(heading), *rows])


def race_table(run: Run) -> str:
    """The floor is the least traffic at the copy rate, or the matrix work at the GEMM rate."""
    copy, gemm = (timed(run).get((f"ceiling/{name}", "fwd", "eager")) for name in ("copy", "gemm"))
    rates = {"bytes": copy["bytes"] / copy["ms"], "flops": gemm["flops"] / gemm["ms"]} if copy and gemm else {}
    rows = []
    for (case, which), ranked in heats(run).items():
        floor = f"{max(ranked[0][unit] / rate for unit, rate in rates.items()):.3f}" if rates else "not run"
        names = ("**ours**" if row["who"] == "ours" else row["who"] for row in ranked)
        cells = ", ".join(f"{name} {row['ms']:.3f} ({row['peak_mib']})" for name, row in zip(names, ranked))
        has_failed = "error" in run.get((case, which, "ours"), {})
        speed = f"{ahead[0]:.2f}×" if (ahead := lead(ranked)) else "no result" if has_failed else "not run"
        rows.append([case, which, floor, speed, cells])
    if not rows:
        return ""
    ceilings = f": copy {rates['bytes'] / 1e9:.2f} TB/s, bf16 GEMM {rates['flops'] / 1e9:.0f} TFLOP/s" if rates else ""
    heading = ["case", "pass", "floor, ms", "ours over the fastest peer", "contestants, fastest first: ms (peak MiB)"]
    return f"{next(iter(run.values()))['card']}{ceilings}.\n\n{markdown(heading, rows)}"


def latency_table(run: Run) -> str:
    def cell(op: str, which: str, who: str, field: str = "host_us") -> str:
        return str(run.get((op, which, who), {}).get(field, "not run"))

    ops = dict.fromkeys(row["case"] for row in run.values() if "host_us" in row or "forward_s" in row)
    heading = ["op", "host µs, fwd", "upstream", "host µs, train", "upstream", "cold forward, s", "cold backward, s"]
    rows = [
        [op]
        + [cell(op, which, who) for which in ("fwd", "train") for who in ("ours", "upstream")]
        + [cell(op, "first", "ours", field) for field in ("forward_s", "backward_s")]
        for op in ops
    ]
    return markdown(heading, rows) if rows else ""


def model_table(run: Run) -> str:
    names = {"upstream": "PyTorch on upstream's kernel", "ours": "PyTorch on ours", "rust": "`xma train --preset 410m`"}
    found = {who: row for who in names if "tokens_per_s" in (row := run.get((MODEL, "train", who), {}))}
    base = found.get("upstream", {}).get("tokens_per_s")
    rows = [
        [
            names[who],
            str(rate := row["tokens_per_s"]),
            f"{rate / base:.2f}×" if base else "not run",
            str(row["peak_mib"]),
        ]
        for who, row in found.items()
    ]
    return markdown(["whole model", "tokens/s", "over upstream", "peak MiB"], rows) if rows else ""


def tables(run: Run) -> str:
    return "\n".join(filter(None, [race_table(run), model_table(run), latency_table(run)]))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print(tables(load(*map(Path, sys.argv[1:]))), end="")
