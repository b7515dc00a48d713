"""Measured rows: their files and their Markdown tables. Times are in microseconds."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks/results"
OURS, BASELINE = "This kernel", "Baseline"
NOISE = 0.02


@dataclass
class Row:
    name: str
    which: str
    times: dict[str, float] = field(default_factory=dict)
    floor: float | None = None
    mebibytes: dict[str, float] = field(default_factory=dict)  # the peak beyond the inputs
    launches: list[str] = field(default_factory=list)  # ours

    def share(self, contender: str = OURS) -> float:
        return self.floor / self.times[contender] if self.floor and contender in self.times else 0

    def speed_over(self, peer: str) -> float:
        return self.times[peer] / self.times[OURS]


# A column's title, and the text of its cell for a row. None stands for a dash.
Columns = Mapping[str, Callable[[Row], str | None]]


def save(folder: Path, card: str, suite: str, setup: dict[str, Any], rows: list[Row]) -> None:
    """Replaces one suite in the card's file, which has a line for each. Leaves out the baseline."""

    def stored(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: stored(each) for key, each in value.items() if each and key != BASELINE}
        return round(value, 3) if isinstance(value, float) else value

    path = folder / f"{'-'.join(re.findall('[a-z0-9]+', card.lower()))}.json"
    suites = json.loads(path.read_text())["suites"] if path.exists() else {}
    suites[suite] = setup | {"rows": [stored(asdict(row)) for row in rows]}
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(suites[name])}" for name in sorted(suites))
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"card": {json.dumps(card)}, "suites": {{\n{lines}\n}}}}\n')


def contenders_in(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.times))


def time_text(time: float | None) -> str | None:
    return None if time is None else f"{time:,.{2 if time < 10 else 1 if time < 1000 else 0}f}"


def share_text(row: Row | None) -> str | None:
    return f"{row.share():.0%}" if row and row.floor else None


def time_columns(rows: Sequence[Row]) -> Columns:
    return {
        name: lambda row, name=name: time_text(row.times.get(name)) for name in contenders_in(rows)
    }


def gain_columns(rows: Sequence[Row]) -> Columns:
    """For whole steps and layers, where we differ from an engine by a percent or so."""
    return {**time_columns(rows), "Gain": lambda row: f"{row.speed_over('engine') - 1:+.1%}"}


def table(title: str, lines: Mapping[str, Sequence[Row]], columns: Columns) -> str:
    """The rows of a line share its cells. A column that would be empty is left out."""

    def cell(column: str, rows: Sequence[Row]) -> str:
        texts = [columns[column](row) for row in rows]
        return " / ".join(text or "-" for text in texts) if any(texts) else "-"

    shown = [name for name in columns if any(cell(name, rows) != "-" for rows in lines.values())]
    body = [[label, *(cell(name, rows) for name in shown)] for label, rows in lines.items()]
    return markdown([title, *shown], body)


def markdown(titles: Sequence[str], body: Iterable[Sequence[str]], labels: int = 1) -> str:
    rule = ["---"] * labels + ["--:"] * (len(titles) - labels)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, rule, *body))


def full_report(rows: list[Row]) -> str:
    columns = {
        "Floor": lambda row: time_text(row.floor),
        "Share": share_text,
        **time_columns(rows),
        "Peak MiB of each": lambda row: ", ".join(f"{peak:.0f}" for peak in row.mebibytes.values()),
        "Our launches": lambda row: ", ".join(row.launches),
    }
    lines = {f"{row.name} {row.which}": [row] for row in rows}
    return f"{table('Workload and pass', lines, columns)}\n\n{summary(rows)}"


def speeds_over(peer: str, rows: Iterable[Row]) -> list[float]:
    return [row.speed_over(peer) for row in rows if peer in row.times]


def summary(rows: list[Row]) -> str:
    """Host time counts only in a suite that has nothing else."""
    lines, counted = [], [row for row in rows if row.floor] or rows
    for peer in contenders_in(counted)[1:]:
        speeds = speeds_over(peer, counted)
        lost = sum(speed < 1 / (1 + NOISE) for speed in speeds)
        lines.append(
            f"- {geometric_mean(speeds):.2f} times the speed of {peer}, as a geometric mean of "
            f"{len(speeds)} rows, and {min(speeds):.2f} at worst. Rows lost by over "
            f"{NOISE:.0%}: {lost}."
        )
    return "\n".join(lines)
