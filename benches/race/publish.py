"""Write a run's tables into docs/performance.md, and its chart to docs/race.svg: python3 publish.py RUN.jsonl ..."""

import math
import sys
from html import escape
from pathlib import Path

from runs import Run, load
from table import heats, lead, tables

START, END = "<!-- race:start -->", "<!-- race:end -->"
LABEL_WIDTH, BAR_WIDTH, NOTE_WIDTH, ROW_HEIGHT, TOP = 330, 340, 130, 24, 56


def chart(run: Run) -> str:
    """A bar for each case's training pass, or its forward pass if it has no other. The bars start at zero."""
    # "train" sorts after "fwd", and so replaces it.
    leads = {case: (which, *ahead) for (case, which), ranked in heats(run).items() if (ahead := lead(ranked))}
    leads = {case: bar for case, bar in leads.items() if not case.startswith(("sweep/", "autocast_", "skewed_"))}
    if not leads:
        raise SystemExit("no case has both a checked time of ours and a peer's")
    unit = BAR_WIDTH / math.ceil(max(1, *(speed for _, speed, _ in leads.values())))
    width, bottom = LABEL_WIDTH + BAR_WIDTH + NOTE_WIDTH, TOP + ROW_HEIGHT * len(leads)
    card = escape(next(iter(run.values()))["card"])
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 28}" width="{width}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        '<rect width="100%" height="100%" fill="#ffffff"/>',
        '<text x="12" y="22" font-weight="bold">Speed over the fastest peer, forward and backward</text>',
        f'<text x="12" y="41" fill="#59636e">{card}; longer is faster</text>',
    ]
    for index, (case, (which, speed, peer)) in enumerate(leads.items()):
        top, label = TOP + ROW_HEIGHT * index, escape(case + (" (forward)" if which == "fwd" else ""))
        colour, note = "#2f6fbb" if speed >= 1 else "#8c959f", LABEL_WIDTH + max(speed, 1) * unit + 6
        lines += [
            f'<text x="{LABEL_WIDTH - 8}" y="{top + 16}" text-anchor="end">{label}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{top + 4}" width="{speed * unit:.1f}" height="16" fill="{colour}"/>',
            f'<text x="{note:.1f}" y="{top + 16}">{speed:.2f}× {escape(peer)}</text>',
        ]
    level = f"{LABEL_WIDTH + unit:.1f}"
    lines += [
        f'<line x1="{level}" y1="{TOP}" x2="{level}" y2="{bottom + 4}" stroke="#1f2328" stroke-dasharray="3 3"/>',
        f'<text x="{level}" y="{bottom + 18}" text-anchor="middle">1×</text>',
    ]
    return "\n".join([*lines, "</svg>\n"])


def publish(run: Run, docs: Path) -> None:
    page, picture = docs / "performance.md", chart(run)
    before, _, rest = (page.read_text("utf-8") if page.exists() else "").partition(START)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{page} lacks the lines {START} and {END}")
    page.write_text(f"{before}{START}\n{tables(run)}{END}{after}", "utf-8")
    (docs / "race.svg").write_text(picture, "utf-8")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    publish(load(*map(Path, sys.argv[1:])), Path(__file__).resolve().parents[2] / "docs")
