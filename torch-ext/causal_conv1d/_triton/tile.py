"""Moves tiles between memory and registers, in either layout.

Triton cannot shift a tensor. So a tile is a tuple of columns, one for each step of a run, and a
shift is another index into the tuple. A column has a lane for each run and channel, with the axis
that is contiguous in memory last. The rest of a kernel need not know the layout.
"""

# Triton builds a tuple by appending, and takes no annotation on one.
# mypy: disable-error-code="assignment, var-annotated"
from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

# In elements. An aligned tensor's inner size and other strides are multiples of it.
ALIGNMENT = tl.constexpr(8)


class Lanes(NamedTuple):
    """The part of the problem that a program owns."""

    row: tl.tensor
    strip: tl.tensor  # counted through all rows
    first_tile: tl.tensor
    end_tile: tl.tensor
    runs: tl.tensor  # each run's offset in a tile
    channel: tl.tensor
    is_channel: tl.tensor
    channels: tl.tensor
    length: tl.tensor


@triton.jit
def _rounded(size: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Changes nothing, but shows the compiler that it may move whole vectors."""
    return size // ALIGNMENT * ALIGNMENT if ALIGNED else size


@triton.jit
def own_lanes(
    channels: tl.tensor, length: tl.tensor, PLAN: tl.constexpr, ALIGNED: tl.constexpr
) -> Lanes:
    TILE: tl.constexpr = PLAN.runs * PLAN.run
    blocks = (channels + PLAN.channels - 1) // PLAN.channels
    strips = (length + PLAN.span - 1) // PLAN.span
    strip = tl.program_id(0) // blocks
    first = strip % strips * (PLAN.span // TILE)
    end = tl.minimum(first + PLAN.span // TILE, (length + TILE - 1) // TILE)
    channel = (tl.program_id(0) % blocks).to(tl.int64) * PLAN.channels + tl.arange(0, PLAN.channels)
    runs = tl.arange(0, PLAN.runs) * PLAN.run
    if PLAN.channel_last:
        channel, runs = channel[None, :], runs[:, None]
        is_channel = channel < _rounded(channels, ALIGNED)
    else:
        channel, runs = channel[:, None], runs[None, :]
        is_channel = channel < channels
    row = (strip // strips).to(tl.int64)
    return Lanes(row, strip, first, end, runs, channel, is_channel, channels.to(tl.int64), length)


@triton.jit
def lines_of(tensor: tl.tuple, lanes: Lanes, PLAN: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tuple:
    """Takes (address, row stride, pitch). Returns where each channel starts, and the pitch."""
    address, row_stride, pitch = tensor
    pitch = _rounded(pitch.to(tl.int64), ALIGNED)
    address += lanes.row * _rounded(row_stride, ALIGNED)
    return address + (lanes.channel if PLAN.channel_last else lanes.channel * pitch), pitch


@triton.jit
def _split(vectors: tl.tensor) -> tl.tuple:
    """The last axis as a tuple. It is free where one thread holds each vector."""
    if vectors.shape[2] == 2:
        first, second = tl.split(vectors)
        columns = (first, second)
    else:
        pairs = tl.reshape(vectors, vectors.shape[0], vectors.shape[1], vectors.shape[2] // 2, 2)
        even, odd = tl.split(pairs)
        evens, odds = _split(even), _split(odd)
        columns = ()
        for i in tl.static_range(len(evens)):
            columns += (evens[i], odds[i])
    return columns


@triton.jit
def _join(tile: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, GAP: tl.constexpr) -> tl.tensor:
    """Undoes `_split` for `COUNT` columns that lie `GAP` apart."""
    if COUNT == 2:
        vectors = tl.join(tile[FIRST], tile[FIRST + GAP])
    else:
        even = _join(tile, FIRST, COUNT // 2, GAP * 2)
        odd = _join(tile, FIRST + GAP, COUNT // 2, GAP * 2)
        vectors = tl.reshape(tl.join(even, odd), even.shape[0], even.shape[1], COUNT)
    return vectors


@triton.jit
def _vectors_at(
    start: tl.tensor, time: tl.tensor, lanes: Lanes, SIZE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """Channel-first: the addresses of `SIZE` steps from `time`, and which of them exist."""
    steps = time[:, :, None] + tl.arange(0, SIZE)
    tested = time[:, :, None] if ALIGNED else steps
    exists = lanes.is_channel[:, :, None] & (tested >= 0) & (tested < lanes.length)
    return start[:, :, None] + steps, exists


@triton.jit
def load_tile(
    lines: tl.tuple,
    time: tl.tensor,
    lanes: Lanes,
    BEFORE: tl.constexpr,
    END: tl.constexpr,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The steps from `time - BEFORE` up to `time + END` in float32, with 0 outside the tensor."""
    start, pitch = lines
    tile = ()
    if PLAN.channel_last:
        start += time * pitch
        for step in tl.static_range(-BEFORE, END):
            exists = lanes.is_channel & (time < lanes.length - step)
            if step < 0:
                exists &= time >= -step
            tile += (tl.load(start + step * pitch, exists, 0.0).to(tl.float32),)
    else:
        SIZE: tl.constexpr = 128 // start.dtype.element_ty.primitive_bitwidth
        for first in tl.static_range(-((BEFORE + SIZE - 1) // SIZE * SIZE), END, SIZE):
            addresses, exists = _vectors_at(start, time + first, lanes, SIZE, ALIGNED)
            columns = _split(tl.load(addresses, exists, 0.0).to(tl.float32))
            for i in tl.static_range(SIZE):
                if first + i >= -BEFORE and first + i < END:
                    tile += (columns[i],)
    return tile


@triton.jit
def store_tile(
    lines: tl.tuple,
    time: tl.tensor,
    lanes: Lanes,
    tile: tl.tuple,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    start, pitch = lines
    if PLAN.channel_last:
        start += time * pitch
        for step in tl.static_range(len(tile)):
            exists = lanes.is_channel & (time < lanes.length - step)
            tl.store(start + step * pitch, tile[step], exists)
    else:
        SIZE: tl.constexpr = 128 // start.dtype.element_ty.primitive_bitwidth
        for first in tl.static_range(0, len(tile), SIZE):
            addresses, exists = _vectors_at(start, time + first, lanes, SIZE, ALIGNED)
            tl.store(addresses, _join(tile, first, SIZE, 1), exists)
