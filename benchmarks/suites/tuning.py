"""The few choices in causal-conv1d/gpu/tuning.h that only a card can settle.

Each line gives a call's time as planned, and then its time with each forced value, as a share of
the first. A value that gains over 2% on a line and loses on none belongs in `with_tuning`.
A value that the usual kernel isn't compiled for moves the call to another, which the line names.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from ..harness import Bench, Case, launches_of, within
from ..rows import BASELINE, OURS, Row, markdown
from ..workload import case_of
from .convolution import MODELS

WORKLOADS = {workload.name: workload for workload in MODELS}
WORKLOADS["float32"] = replace(WORKLOADS["qwen3-next"], batch=2, dtype=torch.float32)
# The other short calls fill a Radeon whatever `fill_threads` is.
WORKLOADS["prefill-64"] = replace(WORKLOADS["prefill-512"], length=64)

SHORT_CALLS = ("prefill-64", "prefill-512", "packed-shard")
# A field of `Tuning`, its values, and the pass and the workloads that it bears on.
CHOICES = [
    ("fast_forward_channels", (2, 4), "forward", ("qwen3-next", "mamba2-2.7b")),
    ("large_forward_channels", (2, 4), "forward", ("packed-16k", "lfm3")),
    ("fill_threads", (64, 128, 256, 512), "forward", SHORT_CALLS),
    ("backward_block_width", (32, 64, 128), "backward", ("qwen3-next", "mamba2-2.7b")),
    ("narrow_backward_steps", (24, 32, 48, 96), "backward", ("qwen3-next", "packed-16k")),
    ("backward_thread_steps", (48, 96, 192), "backward", ("qwen3-next", "packed-16k")),
    ("issue_bound_elements", (0, 1000), "backward", ("float32",)),  # always, or never
    ("max_band_rounds", (8, 16, 32), "backward", ("mamba-2.8b", "long-128k")),
]


def cases(bench: Bench) -> Iterator[Case]:
    kernel = bench.kernel
    for setting, values, which, names in CHOICES:
        for name in names:
            case = case_of(WORKLOADS[name], which, {})
            planned, inputs, peers = partial(case.ours, kernel), bench.draw(case), {}
            usual = set(launches_of(kernel, planned(inputs)))
            for value in values:
                forced = within(kernel.routes.forced(**{setting: value}), planned)
                others = set(launches_of(kernel, forced(inputs))) - usual
                peers[" by ".join([str(value), *sorted(others)])] = forced
            yield replace(case, name=f"{setting}/{name}", peers=peers)


def report(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        values = [value for value in row.times if value not in (OURS, BASELINE)]
        forced = ", ".join(f"{value}: {row.speed_over(value):.0%}" for value in values)
        return [*row.name.split("/"), row.which, f"{row.times[OURS]:.1f}", forced]

    return markdown(["Setting", "Workload", "Pass", "Planned", "Forced"], map(cells, rows), 3)
