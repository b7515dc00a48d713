"""Moves tiles between memory and registers, in either layout.

Triton cannot shift a tensor. So a tile is a tuple of columns, one for each step of a thread tile,
and a shift is another index into the tuple. A column has an element for each thread tile and
channel, with the axis that is contiguous in memory last. The rest of a kernel need not know the
layout.
"""

# Triton builds a tuple by appending, and takes no annotation on one.
# mypy: disable-error-code="assignment, var-annotated"
from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

# In elements. An aligned tensor's inner size and other strides are multiples of it.
ALIGNMENT = tl.constexpr(8)


class Block(NamedTuple):
    """The part of the problem that a program owns."""

    batch: tl.tensor
    chunk: tl.tensor  # counted through the whole batch
    first_tile: tl.tensor
    end_tile: tl.tensor
    offsets: tl.tensor  # each thread tile's offset in a tile
    channel: tl.tensor
    is_channel: tl.tensor
    channels: tl.tensor
    length: tl.tensor


@triton.jit
def _rounded(size: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Changes nothing, but shows the compiler that it may move whole vectors."""
    return size // ALIGNMENT * ALIGNMENT if ALIGNED else size


@triton.jit
def own_block(
    channels: tl.tensor, length: tl.tensor, PLAN: tl.constexpr, ALIGNED: tl.constexpr
) -> Block:
    TILE: tl.constexpr = PLAN.thread_tiles * PLAN.thread_tile
    channel_blocks = (channels + PLAN.channels - 1) // PLAN.channels
    chunks = (length + PLAN.chunk_length - 1) // PLAN.chunk_length
    chunk = tl.program_id(0) // channel_blocks
    first = chunk % chunks * (PLAN.chunk_length // TILE)
    end = tl.minimum(first + PLAN.chunk_length // TILE, (length + TILE - 1) // TILE)
    channel = (tl.program_id(0) % channel_blocks).to(tl.int64) * PLAN.channels + tl.arange(
        0, PLAN.channels
    )
    offsets = tl.arange(0, PLAN.thread_tiles) * PLAN.thread_tile
    if PLAN.channel_last:
        channel, offsets = channel[None, :], offsets[:, None]
        is_channel = channel < _rounded(channels, ALIGNED)
    else:
        channel, offsets = channel[:, None], offsets[None, :]
        is_channel = channel < channels
    batch = (chunk // chunks).to(tl.int64)
    return Block(
        batch, chunk, first, end, offsets, channel, is_channel, channels.to(tl.int64), length
    )


@triton.jit
def channel_pointers(
    tensor: tl.tuple, block: Block, PLAN: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """Takes (address, batch stride, pitch). Returns where each channel starts, and the pitch."""
    address, batch_stride, pitch = tensor
    pitch = _rounded(pitch.to(tl.int64), ALIGNED)
    address += block.batch * _rounded(batch_stride, ALIGNED)
    return address + (block.channel if PLAN.channel_last else block.channel * pitch), pitch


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
    start: tl.tensor, time: tl.tensor, block: Block, SIZE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """Channel-first: the addresses of `SIZE` steps from `time`, and which of them exist."""
    steps = time[:, :, None] + tl.arange(0, SIZE)
    tested = time[:, :, None] if ALIGNED else steps
    exists = block.is_channel[:, :, None] & (tested >= 0) & (tested < block.length)
    return start[:, :, None] + steps, exists


@triton.jit
def load_tile(
    pointers: tl.tuple,
    time: tl.tensor,
    block: Block,
    BEFORE: tl.constexpr,
    END: tl.constexpr,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """The steps from `time - BEFORE` up to `time + END` in float32, with 0 outside the tensor."""
    start, pitch = pointers
    tile = ()
    if PLAN.channel_last:
        start += time * pitch
        for step in tl.static_range(-BEFORE, END):
            exists = block.is_channel & (time < block.length - step)
            if step < 0:
                exists &= time >= -step
            tile += (tl.load(start + step * pitch, exists, 0.0).to(tl.float32),)
    else:
        SIZE: tl.constexpr = 128 // start.dtype.element_ty.primitive_bitwidth
        for first in tl.static_range(-((BEFORE + SIZE - 1) // SIZE * SIZE), END, SIZE):
            addresses, exists = _vectors_at(start, time + first, block, SIZE, ALIGNED)
            columns = _split(tl.load(addresses, exists, 0.0).to(tl.float32))
            for i in tl.static_range(SIZE):
                if first + i >= -BEFORE and first + i < END:
                    tile += (columns[i],)
    return tile


@triton.jit
def store_tile(
    pointers: tl.tuple,
    time: tl.tensor,
    block: Block,
    tile: tl.tuple,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    start, pitch = pointers
    if PLAN.channel_last:
        start += time * pitch
        for step in tl.static_range(len(tile)):
            exists = block.is_channel & (time < block.length - step)
            tl.store(start + step * pitch, tile[step], exists)
    else:
        SIZE: tl.constexpr = 128 // start.dtype.element_ty.primitive_bitwidth
        for first in tl.static_range(0, len(tile), SIZE):
            addresses, exists = _vectors_at(start, time + first, block, SIZE, ALIGNED)
            tl.store(addresses, _join(tile, first, SIZE, 1), exists)
