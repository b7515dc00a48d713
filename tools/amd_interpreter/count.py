"""Runs a model's calls at full size, and prints what each cost as JSON. run_amd.py starts it.

Counts are those of all of a call's launches, for each element of `x`. Waves are those that a SIMD
holds of the launch with the most slots. Each call is bfloat16, and by default of width 4 with SiLU.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from kernels import get_kernel

kernel = get_kernel("kernels-community/causal-conv1d", version=3, backend="cpu")
log = Path(os.environ["AMD_LAUNCH_LOG"])
ones = partial(torch.ones, dtype=torch.bfloat16)
WIDTH = 4
Rows = Iterator[tuple[str, dict[str, float]]]


def cost(call: Callable[[], Any], elements: int) -> tuple[Any, dict[str, float]]:
    log.write_text("")
    result = call()
    launches = [json.loads(line) for line in log.read_text().splitlines()]
    main = max(launches, key=lambda launch: launch["slots"])
    counts = {
        key: round(sum(launch[key] for launch in launches) / elements, digits)
        for key, digits in (("slots", 2), ("accesses", 2), ("stalls", 3))
    }
    return result, counts | {"waves": main["waves"]}


def convolution(
    name: str,
    batch: int,
    channels: int,
    length: int,
    channel_last: bool = True,
    sequence_length: int = 0,
) -> Rows:
    x = ones(batch, length, channels).mT if channel_last else ones(batch, channels, length)
    inputs = [t.requires_grad_() for t in (x, ones(channels, WIDTH), ones(channels))]
    ids = (torch.arange(length) // sequence_length).int()[None] if sequence_length else None
    call = partial(kernel.causal_conv1d_fn, *inputs, seq_idx=ids, activation="silu")
    out, forward = cost(call, x.numel())
    yield f"{name} forward", forward
    call = partial(torch.autograd.grad, out, inputs, torch.ones_like(out))
    yield f"{name} backward", cost(call, x.numel())[1]


def fused(
    name: str,
    fuse: Any,
    channels: int,
    slices: int = 1,
    width: int = WIDTH,
    activation: str | None = "silu",
) -> Rows:
    """An element is one of the convolution's."""
    x = ones(4, 4096, slices * channels).mT
    inputs, elements = [x.requires_grad_(), ones(channels, width)], x.numel() // slices
    call = partial(kernel.causal_conv1d_fn, *inputs, activation=activation, fuse=fuse)
    outs, forward = cost(call, elements)
    yield f"{name} forward", forward
    outs = outs if isinstance(outs, tuple) else (outs,)
    call = partial(torch.autograd.grad, outs, x, [torch.ones_like(out) for out in outs])
    yield f"{name} backward", cost(call, elements)[1]


def decode(name: str, batch: int, channels: int) -> Rows:
    x, state = ones(batch, channels, 1), ones(batch, channels, WIDTH)
    filter = ones(channels, WIDTH), ones(channels)
    yield name, cost(partial(kernel.causal_conv1d_update, x, state, *filter, "silu"), x.numel())[1]


WORKLOADS = {
    "Channel-last": partial(convolution, batch=4, channels=8192, length=4096),
    "Packed": partial(convolution, batch=1, channels=8192, length=16384, sequence_length=683),
    "Channel-first": partial(convolution, batch=8, channels=5120, length=2048, channel_last=False),
    "Decode": partial(decode, batch=1024, channels=8192),
}
QKV = kernel.Split((2048, 2048, 4096), l2norm=(128, 128, None))
ON_REQUEST = {
    "Gated": partial(fused, fuse=kernel.Gated(), channels=2048, slices=3, width=3, activation=None),
    "Residual": partial(fused, fuse=kernel.Residual(), channels=4096),
    "Split": partial(fused, fuse=QKV, channels=8192),
}

if __name__ == "__main__":
    known = WORKLOADS | ON_REQUEST
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"no workload is called {unknown.pop()}: choose from {', '.join(known)}")
    print(json.dumps(dict(row for n in sys.argv[1:] or WORKLOADS for row in known[n](n))))
