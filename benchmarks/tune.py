"""Times the few choices in causal-conv1d/gpu/tuning.h that only a card can settle.

Each line gives a call's time as planned, and then its time with each forced value, as a share of
the first. A value that gains over 2% on a line and loses on none belongs in that card's struct.
A value that the usual kernel isn't compiled for moves the call to another, which the line names.
"""

from __future__ import annotations

import argparse
import sys
from dataclasses import replace
from typing import NamedTuple

import torch
from contenders import Call, load_kernel, ours
from timing import copies_past_cache, device_timer, medians
from workloads import MODELS, Workload

WORKLOADS = {workload.name: workload for workload in MODELS}
WORKLOADS["float32"] = replace(WORKLOADS["qwen3-next"], batch=2, dtype=torch.float32)
# The other short calls fill a Radeon whatever `fill_threads` is.
WORKLOADS["prefill-64"] = replace(WORKLOADS["prefill-512"], length=64)


class Choice(NamedTuple):
    setting: str
    values: tuple[int, ...]
    which: str
    workloads: tuple[str, ...]


SHORT_CALLS = ("prefill-64", "prefill-512", "packed-shard")
CHOICES = [
    Choice("fast_forward_channels", (2, 4), "forward", ("qwen3-next", "mamba2-2.7b")),
    Choice("wide_forward_channels", (2, 4), "forward", ("packed-16k", "lfm3")),
    Choice("fill_threads", (64, 128, 256, 512), "forward", SHORT_CALLS),
    Choice("backward_block_width", (32, 64, 128), "backward", ("qwen3-next", "mamba2-2.7b")),
    Choice("narrow_backward_steps", (24, 32, 48, 96), "backward", ("qwen3-next", "packed-16k")),
    Choice("backward_thread_steps", (48, 96, 192), "backward", ("qwen3-next", "packed-16k")),
    Choice("issue_bound_elements", (0, 1000), "backward", ("float32",)),  # always, or never
    Choice("max_split_rounds", (8, 16, 32), "backward", ("mamba-2.8b", "long-128k")),
]


def kernels_of(call: Call) -> set[str]:
    with load_kernel().routes.record() as launches:
        call()
    return {launch.kernel for launch in launches}


def times_of(choice: Choice, workload: Workload) -> dict[str, float]:
    """A graph keeps the launches that were planned while it was captured."""
    inputs = [workload.draw() for _ in range(copies_past_cache(workload.bytes_moved("forward")))]
    calls = [call for each in inputs if (call := ours(workload, each, choice.which))]
    timers = {"planned": device_timer(calls)}
    planned = kernels_of(calls[0])
    for value in choice.values:
        with load_kernel().routes.forced(**{choice.setting: value}):
            label = " by ".join([str(value), *sorted(kernels_of(calls[0]) - planned)])
            timers[label] = device_timer(calls)
    return medians(timers)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    print(f"{torch.cuda.get_device_name()}\n")
    print("| Setting | Workload | Pass | Planned, µs | Forced |\n|---|---|---|---:|---|")
    for choice in CHOICES:
        for name in choice.workloads:
            times = times_of(choice, WORKLOADS[name])
            planned = times.pop("planned")
            forced = ", ".join(f"{value}: {time / planned:.0%}" for value, time in times.items())
            print(f"| {choice.setting} | {name} | {choice.which} | {planned:.1f} | {forced} |")


if __name__ == "__main__":
    main()
