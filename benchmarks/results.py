"""Measured rows, as a Markdown table and as a chart."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from pathlib import Path

OURS = "This kernel"


@dataclass(frozen=True)
class Row:
    name: str
    which: str
    floor: float | None  # none for host time
    times: dict[str, float]

    def share(self, contender: str) -> float:
        return self.floor / self.times[contender] if self.floor and contender in self.times else 0


def table_head(contenders: list[str]) -> str:
    titles = ["Workload", "Pass", "Floor", "Share", *contenders]
    return f"| {' | '.join(titles)} |\n|---|---|{'---:|' * (len(titles) - 2)}"


def table_line(row: Row, contenders: list[str]) -> str:
    def cell(time: float | None) -> str:
        return "-" if time is None else f"{time:.{2 if time < 10 else 1}f}"

    share = f"{row.share(OURS):.0%}" if row.floor else "-"
    times = [cell(row.times.get(name)) for name in contenders]
    return f"| {' | '.join([row.name, row.which, cell(row.floor), share, *times])} |"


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
    figure = Figure(figsize=(4.2 * len(passes), 5.5), layout="constrained")
    colours = dict(zip(contenders, ["#e8710a", "#1f5fa8", "#6fb1e0", "#8c8c8c", "#cccccc"]))
    height = 0.8 / len(contenders)
    for axes, which in zip(figure.subplots(1, len(passes), squeeze=False)[0], passes):
        shown = [row for row in rows if row.floor and row.which == which]
        for place, name in enumerate(contenders):
            offsets = [line - 0.4 + (place + 0.5) * height for line in range(len(shown))]
            shares = [100 * row.share(name) for row in shown]
            axes.barh(offsets, shares, height, color=colours[name], label=name)
        axes.axvline(100, color="black", linewidth=0.8)
        axes.set_yticks(range(len(shown)), [row.name for row in shown])
        axes.set(title=which, xlabel="% of the speed of memory")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(path, dpi=110)
