"""Measured rows, as a Markdown table and as a chart."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

OURS = "This kernel"
TITLES = ["Workload", "Pass", "Floor", "Share"]
COLOURS = ["#e8710a", "#1f5fa8", "#6fb1e0", "#8c8c8c", "#cccccc", "#f6c08e"]


@dataclass(frozen=True)
class Row:
    name: str
    which: str
    floor: float | None  # none for host time
    times: dict[str, float]

    def share(self, contender: str) -> float:
        return self.floor / self.times[contender] if self.floor and contender in self.times else 0


def table_head(contenders: list[str]) -> str:
    titles = [*TITLES, *contenders]
    return f"| {' | '.join(titles)} |\n|---|---|{'---:|' * (len(titles) - 2)}"


def table_line(row: Row, contenders: list[str]) -> str:
    def cell(time: float | None) -> str:
        return "-" if time is None else f"{time:.{2 if time < 10 else 1}f}"

    share = f"{row.share(OURS):.0%}" if row.floor else "-"
    times = [cell(row.times.get(name)) for name in contenders]
    return f"| {' | '.join([row.name, row.which, cell(row.floor), share, *times])} |"


def read_tables(page: str) -> Iterator[Row]:
    """The rows of each table that `table_head` and `table_line` wrote into a page."""
    for paragraph in page.split("\n\n"):
        lines = [line.strip("| ").split(" | ") for line in paragraph.strip().split("\n")]
        if lines[0][: len(TITLES)] != TITLES:
            continue
        for name, which, floor, _, *cells in lines[2:]:
            named = zip(lines[0][len(TITLES) :], cells)
            times = {contender: float(cell) for contender, cell in named if cell != "-"}
            yield Row(name, which, None if floor == "-" else float(floor), times)


def summary(rows: list[Row], peers: list[str]) -> str:
    lines = []
    for peer in peers:
        shared = [row for row in rows if peer in row.times]
        ratios = [row.times[peer] / row.times[OURS] for row in shared if row.floor]
        lost = [f"{row.name} {row.which}" for row in shared if row.times[peer] < row.times[OURS]]
        if ratios:
            lines.append(
                f"- {statistics.geometric_mean(ratios):.2f} times the speed of {peer}, as a "
                f"geometric mean of {len(ratios)} device rows. "
                f"Slower on: {', '.join(lost) or 'none'}."
            )
    return "\n".join(lines)


def draw_chart(rows: list[Row], contenders: list[str], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    passes = list(dict.fromkeys(row.which for row in rows if row.floor))
    figure = Figure(figsize=(3.8 * len(passes), 5.5), layout="constrained")
    colours, bars = dict(zip(contenders, COLOURS)), {}
    for axes, which in zip(figure.subplots(1, len(passes), squeeze=False)[0], passes):
        shown = [row for row in rows if row.floor and row.which == which]
        timed = [name for name in contenders if any(name in row.times for row in shown)]
        height = 0.8 / len(timed)
        for place, name in enumerate(timed):
            offsets = [line - 0.4 + (place + 0.5) * height for line in range(len(shown))]
            shares = [100 * row.share(name) for row in shown]
            bars[name] = axes.barh(offsets, shares, height, color=colours[name])
        axes.axvline(100, color="black", linewidth=0.8)
        axes.set_yticks(range(len(shown)), [row.name for row in shown])
        axes.set(title=which, xlabel="% of the speed of memory")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    figure.savefig(path, dpi=110)
