"""Random shapes and options, to look for cliffs."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, repeat

import torch

from ..harness import Bench, Case
from ..workload import Workload, cases_of
from .convolution import PEERS

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
WIDTHS = [2, 3, 4, 4, 4]


def draw_channels(rng: random.Random) -> int:
    return int(2 ** rng.uniform(6, 14)) // 8 * 8 + rng.choice([0] * 6 + [1, 2])


def draw_workload(
    rng: random.Random, batch: int, channels: int, length: int, width: int = 0
) -> Workload:
    return Workload(
        "",
        batch,
        channels,
        length,
        channel_last=rng.random() < 0.6,
        pitch=rng.choice([0, 0, 2 * channels, 2 * channels + rng.randint(1, 8)]),
        width=width or rng.choice(WIDTHS),
        activation=rng.choice(["silu", "silu", None]),
        dtype=rng.choice(DTYPES),
    )


def draw_sequence(rng: random.Random) -> Workload | None:
    """From tiny to 2^27 elements, and mostly over 2^24."""
    channels = draw_channels(rng)
    length = rng.choice([int(2 ** rng.uniform(0, 17)), 2 ** rng.randint(0, 17)])
    batch = 2 ** rng.randint(0, 10)
    packed = rng.random() < 0.2 and length >= 1024
    workload = draw_workload(rng, 1 if packed else batch, channels, length)
    if packed:
        workload = workload.packed(length // rng.choice([64, 512]))
    packing = rng.choice(["seq_idx", "cu_seqlens"])
    workload = replace(workload, packing=packing, states=rng.random() < 0.25)
    elements = workload.batch * channels * length
    return workload if 2 ** rng.choice([12, 24, 24]) <= elements <= 2**27 else None


def draw_update(rng: random.Random) -> Workload | None:
    channels, batch = draw_channels(rng), int(2 ** rng.uniform(0, 10.5))
    width, length = rng.choice(WIDTHS), rng.choice([1, 1, rng.randint(2, 8), rng.randint(2, 32)])
    workload = draw_workload(rng, batch, channels, length, width)
    columns = width - 1 + rng.choice([0, 1, rng.randint(0, 8), rng.randint(0, 32)])
    pool, ring = rng.choice([0, 0, 2 * batch]), rng.random() < 0.25
    workload = replace(workload, state_columns=columns, pool=pool, ring=ring)
    return workload if batch * channels >= 2 ** rng.choice([0, 20]) else None


def describe(workload: Workload) -> str:
    layout = "CL" if workload.channel_last else "CF"
    parts = [
        f"{layout}({workload.batch}, {workload.channels}, {workload.length})",
        str(workload.dtype).removeprefix("torch."),
        f"W={workload.width}",
        workload.activation,
        workload.pitch and f"of {workload.pitch}",
        workload.lengths and f"{len(workload.lengths)} by {workload.packing}",
        workload.states and "states",
        workload.state_columns and f"S={workload.state_columns}",
        workload.ring and "ring",
        workload.pool and "pool",
    ]
    return " ".join(part for part in parts if part)


def sweep(draw: Callable[[random.Random], Workload | None], bench: Bench) -> Iterator[Case]:
    drawn = filter(None, map(draw, repeat(random.Random(bench.sweep_seed))))
    workloads = (replace(each, name=describe(each)) for each in islice(drawn, bench.sweep_count))
    return cases_of(workloads, PEERS)


sequences, updates = partial(sweep, draw_sequence), partial(sweep, draw_update)
