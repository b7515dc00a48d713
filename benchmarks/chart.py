"""Draws the README's chart from the manual's tables, so that the two agree. Needs matplotlib."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from results import OURS, Row, draw_chart, read_tables

DOCS = Path(__file__).parents[1] / "docs"
CARD = "NVIDIA H200"
UNFUSED = f"{OURS}, unfused and compiled"
# The fused page's titles, where the chart has others.
RENAMED = {"Fused": OURS, "Unfused, compiled": UNFUSED}


def fused_steps() -> Iterator[Row]:
    for row in read_tables((DOCS / "performance-fusions.md").read_text()):
        if row.which == "step":
            times = {RENAMED.get(name, name): time for name, time in row.times.items()}
            yield replace(row, which="fused training step", times=times)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [*read_tables((DOCS / "performance.md").read_text()), *fused_steps()]
    contenders = [OURS, "Dao-AILab", "fla", "torch.compile", "F.conv1d", UNFUSED]
    draw_chart(rows, contenders, CARD, DOCS / "performance.png")


if __name__ == "__main__":
    main()
