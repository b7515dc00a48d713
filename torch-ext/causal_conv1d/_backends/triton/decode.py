"""The update kernel. A program owns some channels of one batch entry, and so of one slot."""

from __future__ import annotations

import triton
import triton.language as tl

from .taps import activate, load_filter


@triton.jit
def _floor_modulo(value: tl.tensor, MODULUS: tl.constexpr) -> tl.tensor:
    return (value % MODULUS + MODULUS) % MODULUS


@triton.jit
def _input_at(
    x: tl.tensor,
    x_step: tl.tensor,
    state: tl.tensor,
    STATE_STEP: tl.constexpr,
    position: tl.tensor,
    oldest: tl.tensor,
    exists: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Positions from `-COLUMNS` to -1 lie in the state."""
    column = tl.where(oldest + position < 0, oldest + position + COLUMNS, oldest + position)
    new = tl.load(x + position * x_step, exists & (position >= 0), 0.0).to(tl.float32)
    old = tl.load(state + column * STATE_STEP, exists & (position < 0), 0.0).to(tl.float32)
    return tl.where(position >= 0, new, old)


@triton.jit(
    do_not_specialize=[
        *("x", "x_batch", "x_channel", "x_step", "out_batch", "out_channel", "out_step"),
        *("cache_seqlens", "slot_of", "slots", "length"),
    ]
)
def update_kernel(
    x: tl.tensor, x_batch: tl.int64, x_channel: tl.int64, x_step: tl.int64,
    out: tl.tensor, out_batch: tl.int64, out_channel: tl.int64, out_step: tl.int64,
    pool: tl.tensor, pool_slot: tl.tensor, POOL_CHANNEL: tl.constexpr, POOL_STEP: tl.constexpr,
    weight: tl.tensor, bias: tl.tensor, cache_seqlens: tl.tensor, slot_of: tl.tensor,
    slots: tl.int64, channels: tl.tensor, length: tl.int32,
    COLUMNS: tl.constexpr, PADDED_COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr, DILATION: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    channel_blocks = (channels + CHANNELS - 1) // CHANNELS
    batch = (tl.program_id(0) // channel_blocks).to(tl.int64)
    channel = (tl.program_id(0) % channel_blocks).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    is_channel = channel < channels
    slot = batch if slot_of is None else tl.load(slot_of + batch).to(tl.int64)
    is_live = (slot >= 0) & (slot < slots)
    oldest = 0 if cache_seqlens is None else _floor_modulo(tl.load(cache_seqlens + batch), COLUMNS)

    x += batch * x_batch + channel * x_channel
    out += batch * out_batch + channel * out_channel
    state = pool + tl.where(is_live, slot, 0) * pool_slot + channel * POOL_CHANNEL
    exists = is_channel & is_live

    # Each column's next value, by its position.
    column = tl.arange(0, PADDED_COLUMNS)[None, :].to(tl.int64)
    is_written = exists[:, None] & (column < COLUMNS)
    if cache_seqlens is None:
        source = length - COLUMNS + column
    else:
        source = length - 1 - _floor_modulo(oldest + length - 1 - column, COLUMNS)
        is_written &= source >= 0
    latest = _input_at(
        x[:, None], x_step, state[:, None], POOL_STEP, source, oldest, is_written, COLUMNS
    )

    taps, offset = load_filter(weight, bias, channel, is_channel, WIDTH)
    filler = tl.where(slot < 0, 0.0, float("nan"))
    step = tl.full((), 0, tl.int64)
    while step < length:
        total = offset
        for k in tl.static_range(WIDTH):
            position = step - (WIDTH - 1 - k) * DILATION
            value = _input_at(x, x_step, state, POOL_STEP, position, oldest, exists, COLUMNS)
            total += taps[k] * value
        result = tl.where(is_live, activate(total, ACTIVATION), filler)
        tl.store(out + step * out_step, result, is_channel)
        step += 1

    # A column may be read by one thread and written by another.
    tl.debug_barrier()
    tl.store(state[:, None] + column * POOL_STEP, latest, is_written)
