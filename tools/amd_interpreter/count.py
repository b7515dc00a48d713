"""Runs a model's calls at full size, and holds them to their budgets. run_amd.py starts it.

Counts are those of all of a call's launches, for each element of `x`. Waves are those that a SIMD
holds of the launch with the most slots. Each call is bfloat16, and by default of width 4 with SiLU.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from kernels import get_kernel

from buildlib import manifest

kernel = get_kernel("kernels-community/causal-conv1d", version=3, backend="cpu")
log = Path(os.environ["AMD_LAUNCH_LOG"])
ones = partial(torch.ones, dtype=torch.bfloat16)
WIDTH = 4
Rows = Iterator[tuple[str, dict[str, float]]]


def cost(call: Callable[[], Any], elements: int) -> tuple[Any, dict[str, float]]:
    log.write_text("")
    result = call()
    launches = [list(map(float, line.split()[1:])) for line in log.read_text().splitlines()]
    *totals, _ = (sum(column) / elements for column in zip(*launches))
    counts = dict(zip(("slots", "accesses", "stalls"), map(round, totals, (2, 2, 3))))
    return result, counts | {"waves": max(launches)[-1]}


def training(
    name: str,
    shape: tuple[int, int, int],
    channel_last: bool = True,
    width: int = WIDTH,
    slices: int = 1,
    **options: Any,
) -> Rows:
    """`x` has `slices` of the convolution's size. A fused call has no bias, as in its models."""
    batch, channels, length = shape
    x_channels, elements = slices * channels, batch * channels * length
    x = ones(batch, length, x_channels).mT if channel_last else ones(batch, x_channels, length)
    bias = [] if "fuse" in options else [ones(channels)]
    inputs = [tensor.requires_grad_() for tensor in (x, ones(channels, width), *bias)]
    options.setdefault("activation", "silu")
    outs, forward = cost(partial(kernel.causal_conv1d_fn, *inputs, **options), elements)
    yield f"{name} forward", forward
    douts = [torch.ones_like(out) for out in (outs if isinstance(outs, tuple) else [outs])]
    yield f"{name} backward", cost(partial(torch.autograd.grad, outs, inputs, douts), elements)[1]


def decode(name: str, batch: int, channels: int) -> Rows:
    x, state = ones(batch, channels, 1), ones(batch, channels, WIDTH)
    filter = ones(channels, WIDTH), ones(channels)
    yield name, cost(partial(kernel.causal_conv1d_update, x, state, *filter, "silu"), x.numel())[1]


IDS = (torch.arange(16384) // 683).int()[None]
SPEECH = {9: (64, 1024, 500), 15: (16, 2048, 1000), 31: (32, 1024, 750)}  # by width
WORKLOADS = {
    "Channel-last": partial(training, shape=(4, 8192, 4096)),
    "Packed": partial(training, shape=(1, 8192, 16384), seq_idx=IDS),
    "Channel-first": partial(training, shape=(8, 5120, 2048), channel_last=False),
    **{
        f"Channel-{side} W={width}": partial(
            training, shape=shape, channel_last=side == "last", width=width, activation=None
        )
        for side in ("last", "first")
        for width, shape in SPEECH.items()
    },
    "Decode": partial(decode, batch=1024, channels=8192),
}
QKV = kernel.Split((2048, 2048, 4096), l2norm=(128, 128, None))
gated = partial(training, fuse=kernel.Gated(), slices=3, width=3, activation=None)
ON_REQUEST = {
    "Gated": partial(gated, shape=(4, 2048, 4096)),
    "Residual": partial(training, shape=(4, 4096, 4096), fuse=kernel.Residual()),
    "Split": partial(training, shape=(4, 8192, 4096), fuse=QKV),
}


def main() -> None:
    known = WORKLOADS | ON_REQUEST
    parser = argparse.ArgumentParser("run_amd ARCH count")
    parser.add_argument("--workload", action="append", choices=known)
    parser.add_argument("--budgets", metavar="ARCH")
    args, faults = parser.parse_args(), []
    budgets = manifest.read("tools/amd_interpreter/budgets.toml").get(args.budgets, {})
    for name in args.workload or WORKLOADS:
        for row, counts in known[name](name):
            print(f"{row:30}", *(f"{count:8g} {key}" for key, count in counts.items()), flush=True)
            for key, budget in budgets.get(row, {}).items():
                if counts[key] < budget if key == "waves" else counts[key] > budget:
                    faults.append(f"error: {row} has {counts[key]} {key}, for a budget of {budget}")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
