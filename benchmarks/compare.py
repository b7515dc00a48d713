"""Times the local GPU build beside the memory floor and whichever peers are installed."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import torch
import workloads
from contenders import Contender, installed_peers, load_kernel, ours
from results import OURS, Row, draw_chart, summary, table_head, table_line
from sweeps import SWEEPS, sweep
from timing import bandwidth, copies_past_cache, device_timer, host_timer, medians
from workloads import Workload

SUITES = {
    "models": workloads.MODELS,
    "filters": workloads.FILTERS,
    "packed": workloads.PACKED,
    "ragged": workloads.RAGGED,
}


def measure(
    workload: Workload, contenders: dict[str, Contender], bytes_per_us: float | None
) -> Iterator[Row]:
    """Device time, or with no bandwidth host time."""
    copies = copies_past_cache(workload.bytes_moved("forward")) if bytes_per_us else 1
    inputs = [workload.draw() for _ in range(copies)]
    for which in workload.passes if bytes_per_us else workload.passes[:1]:
        timers = {}
        for name, contender in contenders.items():
            try:
                calls = [call for each in inputs if (call := contender(workload, each, which))]
                if calls:
                    timers[name] = device_timer(calls) if bytes_per_us else host_timer(calls)
            except Exception as error:
                if name == OURS:
                    raise
                print(f"{name} failed on {workload.name} {which}: {error!r:.200}", file=sys.stderr)
        floor = workload.bytes_moved(which) / bytes_per_us if bytes_per_us else None
        yield Row(workload.name, which, floor, medians(timers))


def parse_arguments(peers: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=[*SUITES, *SWEEPS], default="models")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="the workloads to time")
    parser.add_argument(
        "--peers", nargs="*", choices=peers, default=peers, help="of those that are installed"
    )
    parser.add_argument("--count", type=int, default=60, help="random workloads in a sweep")
    parser.add_argument("--seed", type=int, default=0, help="of a sweep")
    parser.add_argument(
        "--backend", choices=["triton", "pytorch"], help="instead of the native one"
    )
    parser.add_argument("--chart", type=Path, help="an image to draw (needs matplotlib)")
    return parser.parse_args()


def run(arguments: argparse.Namespace, peers: dict[str, Contender]) -> None:
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    contenders = {OURS: ours, **{name: peers[name] for name in arguments.peers}}
    names = list(contenders)
    bytes_per_us = bandwidth()
    suite = SUITES.get(arguments.suite) or sweep(
        SWEEPS[arguments.suite], arguments.count, arguments.seed
    )
    plan: list[tuple[Workload, float | None]] = [(workload, bytes_per_us) for workload in suite]
    if arguments.suite == "models":
        plan += [(workload, None) for workload in workloads.HOST]

    card = torch.cuda.get_device_name()
    print(
        f"{card}, torch {torch.__version__}, backend {load_kernel().backend_for('cuda')}, "
        f"{bytes_per_us / 1e6:.2f} TB/s. Times are in µs.\n\n{table_head(names)}"
    )
    rows = []
    for workload, speed in plan:
        if not arguments.only or workload.name in arguments.only:
            for row in measure(workload, contenders, speed):
                rows.append(row)
                print(table_line(row, names), flush=True)
    print(f"\n{summary(rows, names[1:])}")
    if arguments.chart:
        draw_chart(rows, names, card, arguments.chart)


def main() -> None:
    peers = installed_peers()
    arguments = parse_arguments(list(peers))
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU. benchmarks/compare_cpu.py times the CPU backend.")
    backend = arguments.backend
    with load_kernel()._backends.forced(backend) if backend else nullcontext():
        run(arguments, peers)


if __name__ == "__main__":
    main()
