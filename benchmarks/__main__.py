"""Times the build in build/ beside the memory floor and whichever peers are installed.

docs/performance.md describes the suites and the method.
"""

import argparse
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import torch

from . import pages
from .harness import Bench, Suite, card_name, measure, versions
from .rows import BASELINE, NOISE, OURS, RESULTS, ROOT, Row, save
from .suites import SUITES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; default: the first")
    add("--only", nargs="+", metavar="NAME", help="rows' names, or patterns such as 'split*'")
    add("--peers", nargs="*", metavar="NAME", help="columns' titles; default: all installed")
    add("--baseline", type=Path, metavar="FOLDER", help="also time the build in FOLDER/build")
    add("--count", type=int, default=60, help="of the random workloads in a sweep")
    add("--seed", type=int, default=0, help="of a sweep")
    add("--out", type=Path, metavar="FOLDER", help="for CARD.json, in place of benchmarks/results")
    add("--commit", help="to record; default: what git describes")
    add("--pages", action="store_true", help="only rewrite the manual from benchmarks/results")
    arguments = parser.parse_args()
    arguments.suites = arguments.suites or list(SUITES)[:1]
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"SUITE must be among {', '.join(SUITES)}, got {', '.join(unknown)}")
    return arguments


def current_commit() -> str:
    command = "git describe --always --dirty"
    git = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    return git.stdout.strip() or "unknown"


def run(suite: Suite, bench: Bench, patterns: list[str]) -> list[Row]:
    rows = []
    for case in suite.cases(bench):
        if any(fnmatch(case.name, pattern) for pattern in patterns):
            print(f"Timing {case.name} {case.which}", file=sys.stderr, flush=True)
            try:
                rows.append(measure(case, bench))
            except Exception as error:  # The other rows are still worth having.
                bench.faults.append(f"{case.name} {case.which} failed: {error!r:.300}")
    return rows


def slower_rows(rows: list[Row]) -> list[str]:
    return [
        f"{row.name} {row.which} is {row.speed_over(BASELINE) ** -1 - 1:.1%} slower than the "
        f"baseline: {row.times[OURS]:.2f} µs against {row.times[BASELINE]:.2f}"
        for row in rows
        if BASELINE in row.times and row.times[OURS] > (1 + NOISE) * row.times[BASELINE]
    ]


def main() -> None:
    arguments = parse_arguments()
    if arguments.pages:
        return pages.write()
    commit, faults = arguments.commit or current_commit(), []
    # A run that leaves out rows or peers must not replace the manual's figures.
    is_whole = not arguments.only and arguments.peers is None
    folder = arguments.out or (RESULTS if is_whole else None)
    for name in arguments.suites:
        suite = SUITES[name]
        device = suite.device or ("cuda" if torch.cuda.is_available() else "cpu")
        if device == "cuda" and not torch.cuda.is_available():
            sys.exit(f"The suite {name} needs a GPU. `python -m benchmarks cpu` times the CPU.")
        bench = Bench(device, arguments.baseline, arguments.peers, arguments.count, arguments.seed)
        rows = run(suite, bench, arguments.only or ["*"])
        faults += [f"{name}: {fault}" for fault in bench.faults + slower_rows(rows)]
        if rows:
            card, setup = card_name(device), {"commit": commit, **bench.setup(), **versions()}
            facts = ", ".join(f"{key} {value}" for key, value in setup.items())
            print(f"\n{name} on {card}, in µs: {facts}\n\n{suite.report(rows)}", flush=True)
            if folder:
                save(folder, card, name, setup, rows)
    if faults:
        sys.exit("\n".join(["", *faults]))
    if arguments.baseline:
        print(f"\nNo row is over {NOISE:.0%} slower than the baseline.")


if __name__ == "__main__":
    main()
