"""Runs the benchmarks' calls at full size, and holds them to their budgets. run_amd.py starts it.

Counts are those of all of a call's launches, for each element of `x`. Waves are those that a SIMD
holds of the launch with the most slots.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from kernels import get_kernel

from benchmarks.suites.convolution import MODELS, WIDE_FILTERS
from benchmarks.suites.fusions import TRAINING
from benchmarks.workload import Workload, through_package
from buildlib import manifest

WORKLOADS = {workload.name: workload for workload in (*MODELS, *WIDE_FILTERS, *TRAINING)}
SPEECH = [each.name for each in WIDE_FILTERS if each.width <= 32 and not each.states]
DEFAULT = "qwen3-next", "packed-16k", "mamba-2.8b", *SPEECH, "decode/1024"


def take_counts(workload: Workload) -> dict[str, float]:
    """Those of the launches since the last call."""
    log = Path(os.environ["AMD_LAUNCH_LOG"])
    launches = [list(map(float, line.split()[1:])) for line in log.read_text().splitlines()]
    log.write_text("")
    elements = workload.batch * workload.channels * workload.length
    *totals, _ = (sum(column) / elements for column in zip(*launches))
    counts = dict(zip(("slots", "accesses", "stalls"), map(round, totals, (2, 2, 3))))
    return counts | {"waves": max(launches)[-1]}


def rows_of(workload: Workload) -> Iterator[tuple[str, dict[str, float]]]:
    kernel = get_kernel("kernels-community/causal-conv1d", version=3, backend="cpu")
    which = "update" if workload.state_columns else "backward"
    call = through_package(workload, which, kernel, workload.draw())
    if which == "backward":  # Preparing it has run the forward.
        yield f"{workload.name} forward", take_counts(workload)
    call()
    yield f"{workload.name} {which}", take_counts(workload)


def main() -> None:
    parser = argparse.ArgumentParser("run_amd ARCH count")
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--budgets", metavar="ARCH")
    args, faults = parser.parse_args(), []
    budgets = manifest.read("tools/amd_interpreter/budgets.toml").get(args.budgets, {})
    for name in args.workload or DEFAULT:
        for row, counts in rows_of(WORKLOADS[name]):
            print(f"{row:30}", *(f"{count:8g} {key}" for key, count in counts.items()), flush=True)
            for key, budget in budgets.get(row, {}).items():
                if counts[key] < budget if key == "waves" else counts[key] > budget:
                    faults.append(f"error: {row} has {counts[key]} {key}, for a budget of {budget}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
