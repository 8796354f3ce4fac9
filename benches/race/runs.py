"""Reads a race's results, and merges the parts of one: python3 runs.py PART.jsonl ... > RUN.jsonl"""

import json
import sys
from pathlib import Path
from typing import Any

Row = dict[str, Any]
# By case, pass and contestant.
Run = dict[tuple[str, str, str], Row]
# The case of model.py.
MODEL = "model/410m"


def load(*paths: Path) -> Run:
    """Of repeated rows the last counts, so a later failure cancels an earlier time."""
    rows = [json.loads(line) for path in paths for line in path.read_text().splitlines() if line.strip()]
    if len(cards := {row["card"] for row in rows}) > 1:
        raise SystemExit(f"times from different cards cannot be compared: {', '.join(sorted(cards))}")
    return {(row["case"], row["pass"], row["who"]): row for row in rows}


def is_ours(who: str) -> bool:
    """Only "ours" is held to the targets. Another form of the op, such as "ours_two_passes", is shown beside it."""
    return who.startswith("ours")


def timed(run: Run) -> Run:
    """A time of ours counts only if its result was checked."""
    return {key: row for key, row in run.items() if "ms" in row and (not is_ours(row["who"]) or "agrees_with" in row)}


def append(path: Path, row: Row) -> None:
    with path.open("a") as log:
        print(json.dumps(row), file=log)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for _, merged in sorted(load(*map(Path, sys.argv[1:])).items()):
        print(json.dumps(merged))
