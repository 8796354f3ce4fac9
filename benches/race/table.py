"""Print a race's results as Markdown: python3 table.py RUN.jsonl ..."""

import sys
from collections import defaultdict
from pathlib import Path

from runs import MODEL, Row, Run, is_ours, load, timed

MODELS = {
    "model/qwen3_5": "Qwen3.5, 0.75B",
    "model/granite4h": "Granite 4 H, 24 layers",
    "model/qwen3_moe": "Qwen3 MoE, 12 layers",
    "model/llama": "Llama 3.2, 1B",
    MODEL: "M2RNN, 410M",
}
OUR_STACKS = {"ours": "**PyTorch on ours**", "ours+adamw": "PyTorch on ours, with our AdamW", "rust": "`xma train`"}
OTHER_STACKS = {
    "upstream": "upstream XMA",
    "plain": "transformers",
    "compile": "transformers with torch.compile",
    "liger": "transformers with Liger",
}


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
    peers = ["eager", "upstream"]
    heading = ["op", "host µs, fwd", *peers, "host µs, train", *peers, "cold forward, s", "cold backward, s"]
    rows = [
        [op]
        + [cell(op, which, who) for which in ("fwd", "train") for who in ("ours", *peers)]
        + [cell(op, "first", "ours", field) for field in ("forward_s", "backward_s")]
        for op in ops
    ]
    return markdown(heading, rows) if rows else ""


def stacks_of(run: Run) -> dict[str, list[Row]]:
    """The stacks that trained each whole model, fastest first."""
    rows = sorted((row for row in run.values() if "tokens_per_s" in row), key=lambda row: -row["tokens_per_s"])
    return {name: found for case, name in MODELS.items() if (found := [row for row in rows if row["case"] == case])}


def model_leads(run: Run) -> dict[str, tuple[float, str]]:
    """Our rate from PyTorch over that of the fastest other stack, and that stack."""
    leads = {}
    for model, rows in stacks_of(run).items():
        ours = next((row for row in rows if row["who"] == "ours"), None)
        other = next((row for row in rows if row["who"] in OTHER_STACKS), None)
        if ours and other:
            leads[model] = ours["tokens_per_s"] / other["tokens_per_s"], OTHER_STACKS[other["who"]]
    return leads


def model_table(run: Run) -> str:
    leads, names = model_leads(run), OUR_STACKS | OTHER_STACKS
    rows = [
        [
            model,
            names[row["who"]],
            str(row["tokens_per_s"]),
            str(row["peak_mib"]),
            f"{leads[model][0]:.2f}×" if row["who"] == "ours" and model in leads else "",
        ]
        for model, found in stacks_of(run).items()
        for row in found
    ]
    return markdown(["model", "stack", "tokens/s", "peak MiB", "over the fastest other"], rows) if rows else ""


def kernel_tables(run: Run) -> str:
    return "\n".join(filter(None, [race_table(run), latency_table(run)]))


def tables(run: Run) -> str:
    return "\n".join(filter(None, [kernel_tables(run), model_table(run)]))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    print(tables(load(*map(Path, sys.argv[1:]))), end="")
