"""Writes the manual's tables and chart from benchmarks/results, so that no figure is typed.

A page holds each block between `<!-- benchmarks: NAME... -->` and `<!-- end -->`.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from statistics import geometric_mean, median
from typing import Any

from .rows import (
    OURS,
    RESULTS,
    ROOT,
    Row,
    contenders_in,
    gain_columns,
    markdown,
    share_text,
    speeds_over,
    summary,
    table,
    time_columns,
)

PAGES = ROOT / "README.md", ROOT / "docs/performance.md"
CHART, CHART_SUITES = ROOT / "docs/performance.png", ("kernel", "fused-training")
# A table or chart is of the first card that ran all its suites. The others add a column of shares.
CARDS = {"H200": "nvidia-h200.json", "H100": "nvidia-h100-80gb-hbm3.json"}
COLOURS = {
    OURS: "#e8710a",
    "Dao-AILab": "#1f5fa8",
    "fla": "#6fb1e0",
    "torch.compile": "#8c8c8c",
    "F.conv1d": "#cccccc",
    "unfused-compiled": "#f6c08e",
}


@cache
def suites_of(card: str) -> dict[str, Any]:
    path = RESULTS / CARDS[card]
    return json.loads(path.read_text())["suites"] if path.exists() else {}


def rows_of(card: str, *suites: str) -> list[Row]:
    return [Row(**row) for name in suites for row in suites_of(card).get(name, {}).get("rows", [])]


def card_for(*suites: str) -> str:
    return max(CARDS, key=lambda card: sum(name in suites_of(card) for name in suites))


def lines_of(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Puts the passes of a workload, and the rows "NAME/1", "NAME/2" and so on, on one line."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.name.partition("/")[0], []).append(row)
    lines = {}
    for name, group in groups.items():
        variants = " / ".join(dict.fromkeys(row.name.partition("/")[2] for row in group))
        passes = " / ".join(dict.fromkeys(row.which for row in group))
        implied = passes in ("forward / backward", "forward / step") or variants
        lines[": ".join(filter(None, [name, variants if implied else passes]))] = group
    return lines


def peak_text(row: Row) -> str | None:
    peers = [peak for name, peak in row.mebibytes.items() if name != OURS]
    is_training = row.which in ("step", "training")
    return f"{row.mebibytes[OURS]:,.0f} ({min(peers):,.0f})" if peers and is_training else None


def suites_table(*suites: str) -> str:
    main = card_for(*suites)
    rows = rows_of(main, *suites)
    columns = {"Share": share_text, **time_columns(rows), "Peak MiB": peak_text}
    for card in (card for card in CARDS if card != main):
        twins = {(row.name, row.which): row for row in rows_of(card, *suites)}
        columns[f"Share, {card}"] = lambda row, t=twins: share_text(t.get((row.name, row.which)))
    return table(f"On an {main}", lines_of(rows), columns)


def gains() -> str:
    card = card_for("steps", "neighbours")
    rows = rows_of(card, "steps", "neighbours")
    return table(f"On an {card}", lines_of(rows), gain_columns(rows))


def runs() -> str:
    """Each card's commits, bandwidths and versions."""
    lines = []
    for card in filter(suites_of, CARDS):
        values: dict[str, set[str]] = {}
        for suite in suites_of(card).values():
            for key in [key for key in suite if key not in ("rows", "backend")]:
                values.setdefault(key, set()).add(str(suite[key]))
        facts = (f"{key} {' or '.join(sorted(each))}" for key, each in values.items())
        lines.append(f"- {card}: {', '.join(facts)}.")
    return "\n".join(lines)


def sum_up(form: str, figures: list[float]) -> str:
    low, high = min(figures), max(figures)
    return form.format(low=low, high=high, mean=geometric_mean(figures), median=median(figures))


def headline_figures(card: str) -> Iterator[tuple[str, str, str, list[float]]]:
    """What is timed, against what, how the figures are summed up, and the figures."""
    mean, span, typical_share = "{mean:.2f}x", "{low:.2f} to {high:.2f}x", "{median:.0%}"
    kernel = [row for row in rows_of(card, "kernel") if row.floor]
    host = [row for row in rows_of(card, "kernel") if not row.floor]
    steps = [row for row in rows_of(card, "fused-training") if row.which == "step"]
    engines = [row for row in rows_of(card, "engines") if row.floor]
    models = [row for row in rows_of(card, "models") if row.which != "decode"]
    dao = "The Dao-AILab package"

    what = "The kernel: a geometric mean over forward, backward and decode"
    yield what, dao, mean, speeds_over("Dao-AILab", kernel)
    yield "", "fla", mean, speeds_over("fla", kernel)
    for which in ("forward", "backward"):
        shares = [row.share() for row in kernel if row.which == which]
        yield f"The median {which}", "The speed of memory", typical_share, shares
    yield "An eager call, by its host time", dao, span, speeds_over("Dao-AILab", host)
    what = "A fused block: a training step of gates, a residual, or q, k and v"
    best = [min(map(row.speed_over, row.times.keys() - {OURS}), default=0) for row in steps]
    yield what, "The best peer", span, list(filter(None, best))
    yield "An engine's calls", "vLLM and SGLang", mean, speeds_over("engine", engines)
    whole = speeds_over("engine", rows_of(card, "steps"))
    yield "A whole step of vLLM 0.36: decode, prefill", "Its own kernels", span, whole
    what = "Four layers of LFM2 or Qwen3.5 with `use_in`: prefill, second turn, training"
    yield what, "Stock transformers", span, speeds_over("stock", models)
    yield "", dao, span, speeds_over("Dao-AILab", models)
    what = "The whole encoder of w2v-BERT or VibeVoice with `use_in`: forward, training"
    yield what, "Stock transformers", span, speeds_over("stock", rows_of(card, "encoders"))


def headline() -> str:
    cards = list(filter(suites_of, CARDS))
    body = [
        [*line[0][:2], *(sum_up(form, figures) if figures else "-" for *_, form, figures in line)]
        for line in zip(*map(headline_figures, cards))
        if any(figures for *_, figures in line)
    ]
    return markdown(["What is timed", "Against", *(f"On an {card}" for card in cards)], body, 2)


def sweeps() -> str:
    lines = [
        f"- `{name}`, on an {card_for(name)}: {line[2:]}"
        for name in ("sweep", "decode-sweep")
        for line in summary(rows_of(card_for(name), name)).splitlines()
    ]
    return "\n".join(lines)


def current_text(page: str) -> str:
    def block(match: re.Match[str]) -> str:
        special = {"headline": headline, "gains": gains, "runs": runs, "sweeps": sweeps}
        text = special.get(match[2], partial(suites_table, *match[2].split()))()
        return f"{match[1]}\n{text}\n<!-- end -->"

    return re.sub(r"(?s)(<!-- benchmarks: (.*?) -->).*?<!-- end -->", block, page)


def chart_panels() -> dict[str, list[Row]]:
    card = card_for(*CHART_SUITES)
    kernel = [row for row in rows_of(card, "kernel") if row.floor]
    panels = {row.which: [each for each in kernel if each.which == row.which] for row in kernel}
    steps = [row for row in rows_of(card, "fused-training") if row.which == "step"]
    return panels | ({"fused training step": steps} if steps else {})


def chart_digest() -> str:
    """Stored in the image, whose other bytes change with matplotlib's version."""
    return hashlib.sha256(repr(chart_panels()).encode()).hexdigest()


def draw_chart() -> None:
    from matplotlib.figure import Figure

    panels, bars = chart_panels(), {}
    figure = Figure(figsize=(3.8 * len(panels), 5.5), layout="constrained")
    for axes, title in zip(figure.subplots(1, len(panels)), panels):
        rows = panels[title]
        timed = [name for name in COLOURS if name in contenders_in(rows)]
        height = 0.8 / len(timed)
        for place, name in enumerate(timed):
            offsets = [line - 0.4 + (place + 0.5) * height for line in range(len(rows))]
            shares = [100 * row.share(name) for row in rows]
            bars[name] = axes.barh(offsets, shares, height, color=COLOURS[name])
        axes.axvline(100, color="black", linewidth=0.8)
        axes.set_yticks(range(len(rows)), [row.name for row in rows])
        axes.set(title=title, xlabel="% of the speed of memory")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"NVIDIA {card_for(*CHART_SUITES)}")
    figure.legend(bars.values(), bars, loc="outside lower center", ncols=len(bars), frameon=False)
    figure.savefig(CHART, dpi=110, metadata={"Source": chart_digest()})


def write() -> None:
    for page in PAGES:
        page.write_text(current_text(page.read_text(encoding="utf-8")), encoding="utf-8")
    draw_chart()
