"""The forward and backward kernels.

Each thread tile reads its halo again, from the cache, so a tensor leaves memory once. States are
contiguous (batch, column, channel), and `seq_idx` is contiguous (batch, step).
"""

# Triton builds a tuple by appending, and takes no annotation on one.
# mypy: disable-error-code="assignment, var-annotated"
from __future__ import annotations

import triton
import triton.language as tl

from .taps import activate, activation_gradient, load_filter
from .tile import Block, channel_pointers, load_tile, own_block, store_tile

# Whatever can change with the length is left unspecialised, so that a new one compiles nothing.
# In channel-first that includes alignment: `ALIGNED` is then None, and the kernel has two bodies.
_VARYING = ["channels", "length", "is_aligned", "seq_idx", "x_batch", "x_pitch"]


@triton.jit
def _state_at(states: tl.tensor, column: tl.tensor, block: Block, PLAN: tl.constexpr) -> tl.tuple:
    """The address of a column of the sequence's state, and whether there is such a column."""
    address = states + (block.batch * PLAN.history + column) * block.channels + block.channel
    return address, block.is_channel & (column >= 0) & (column < PLAN.history)


@triton.jit
def _load_state(
    states: tl.tensor, column: tl.tensor, block: Block, PLAN: tl.constexpr
) -> tl.tensor:
    address, exists = _state_at(states, column, block, PLAN)
    return tl.load(address, exists, 0.0).to(tl.float32)


@triton.jit
def _load_inputs(
    x: tl.tuple,
    seq_idx: tl.tensor,
    initial: tl.tensor,
    time: tl.tensor,
    block: Block,
    END: tl.constexpr,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Returns the values and the ids, if any, of the steps from the history up to `time + END`."""
    HISTORY: tl.constexpr = PLAN.history
    columns = load_tile(x, time, block, HISTORY, END, PLAN, ALIGNED)
    values, ids = (), ()
    for i in tl.static_range(HISTORY + END):
        value, step = columns[i], time + (i - HISTORY)
        if initial is not None and i < HISTORY:
            value = tl.where(step < 0, _load_state(initial, time + i, block, PLAN), value)
        values += (value,)
        if seq_idx is not None:
            # The initial state carries the first id, and steps past the end are padding.
            address = seq_idx + block.batch * block.length + tl.maximum(step, 0)
            ids += (tl.load(address, step < block.length, -1),)
    return values, ids


@triton.jit
def _sum_at(
    values: tl.tuple,
    ids: tl.tuple,
    taps: tl.tuple,
    bias: tl.tensor,
    STEP: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tensor:
    total = bias
    for k in tl.static_range(len(taps)):
        value = values[STEP + k * PLAN.dilation]
        if len(ids) > 0:
            value = tl.where(ids[STEP + k * PLAN.dilation] == ids[STEP + PLAN.history], value, 0.0)
        total += taps[k] * value
    return total


@triton.jit
def _forward(
    x: tl.tuple, out: tl.tuple,
    weight: tl.tensor, bias: tl.tensor, seq_idx: tl.tensor, initial: tl.tensor,
    channels: tl.tensor, length: tl.tensor, PLAN: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    THREAD_TILE: tl.constexpr = PLAN.thread_tile
    block = own_block(channels, length, PLAN, ALIGNED)
    x_pointers = channel_pointers(x, block, PLAN, ALIGNED)
    out_pointers = channel_pointers(out, block, PLAN, ALIGNED)
    taps, offset = load_filter(weight, bias, block.channel, block.is_channel, PLAN.width)
    tile = block.first_tile
    while tile < block.end_tile:
        time = tile * (PLAN.thread_tiles * THREAD_TILE) + block.offsets
        tile += 1
        values, ids = _load_inputs(
            x_pointers, seq_idx, initial, time, block, THREAD_TILE, PLAN, ALIGNED
        )
        results = ()
        for step in tl.static_range(THREAD_TILE):
            result = activate(_sum_at(values, ids, taps, offset, step, PLAN), PLAN.activation)
            if seq_idx is not None:
                result = tl.where(ids[step + PLAN.history] >= 0, result, 0.0)
            results += (result,)
        store_tile(out_pointers, time, block, results, PLAN, ALIGNED)


@triton.jit
def _input_gradient(
    dsums: tl.tuple, ids: tl.tuple, taps: tl.tuple, STEP: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """`STEP` is negative for a column of the initial state."""
    total = tl.full(dsums[0].shape, 0.0, tl.float32)
    for k in tl.static_range(len(taps)):
        if STEP + PLAN.history - k * PLAN.dilation >= 0:
            dsum = dsums[STEP + PLAN.history - k * PLAN.dilation]
            if len(ids) > 0:
                reader = ids[STEP + 2 * PLAN.history - k * PLAN.dilation]
                dsum = tl.where(reader == ids[STEP + PLAN.history], dsum, 0.0)
            total += taps[k] * dsum
    return total


@triton.jit
def _backward(
    x: tl.tuple, dout: tl.tuple, dx: tl.tuple,
    weight: tl.tensor, bias: tl.tensor, seq_idx: tl.tensor, initial: tl.tensor,
    unpadded_lengths: tl.tensor, dfinal: tl.tensor, dinitial: tl.tensor, partials: tl.tensor,
    channels: tl.tensor, length: tl.tensor, PLAN: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """Writes its share of dweight and dbias to `partials`, (chunk, width + 1, channel)."""
    THREAD_TILE: tl.constexpr = PLAN.thread_tile
    WIDTH: tl.constexpr = PLAN.width
    HISTORY: tl.constexpr = PLAN.history
    # A thread tile's inputs reach this many outputs.
    REACH: tl.constexpr = THREAD_TILE + HISTORY
    block = own_block(channels, length, PLAN, ALIGNED)
    x_pointers = channel_pointers(x, block, PLAN, ALIGNED)
    dx_pointers = channel_pointers(dx, block, PLAN, ALIGNED)
    dout_pointers = channel_pointers(dout, block, PLAN, ALIGNED)
    taps, offset = load_filter(weight, bias, block.channel, block.is_channel, WIDTH)
    shares = (tl.full((block.offsets + block.channel).shape, 0.0, tl.float32),) * (WIDTH + 1)
    state_end = length if unpadded_lengths is None else tl.load(unpadded_lengths + block.batch)

    tile = block.first_tile
    while tile < block.end_tile:
        time = tile * (PLAN.thread_tiles * THREAD_TILE) + block.offsets
        tile += 1
        values, ids = _load_inputs(x_pointers, seq_idx, initial, time, block, REACH, PLAN, ALIGNED)
        douts = load_tile(dout_pointers, time, block, 0, REACH, PLAN, ALIGNED)
        dsums, is_real = (), ()
        for step in tl.static_range(REACH):
            is_real += (time < length - step if seq_idx is None else ids[step + HISTORY] >= 0,)
            total = _sum_at(values, ids, taps, offset, step, PLAN)
            dsum = activation_gradient(total, douts[step], PLAN.activation)
            dsums += (tl.where(is_real[step], dsum, 0.0),)

        grown = ()
        for k in tl.static_range(WIDTH + 1):
            share = shares[k]
            for step in tl.static_range(THREAD_TILE):
                if k == WIDTH:
                    share += dsums[step]
                else:
                    counts = is_real[step]
                    if seq_idx is not None:
                        counts &= ids[step + k * PLAN.dilation] == ids[step + HISTORY]
                    product = dsums[step] * values[step + k * PLAN.dilation]
                    share = tl.where(counts, share + product, share)
            grown += (share,)
        shares = grown

        results = ()
        for step in tl.static_range(0 if dinitial is None else -HISTORY, THREAD_TILE):
            result = _input_gradient(dsums, ids, taps, step, PLAN)
            if dfinal is not None:
                result += _load_state(dfinal, time + (step + HISTORY) - state_end, block, PLAN)
            if step >= 0:
                results += (result,)
            else:
                address, exists = _state_at(dinitial, time + (step + HISTORY), block, PLAN)
                tl.store(address, result, exists & (time == 0))
        store_tile(dx_pointers, time, block, results, PLAN, ALIGNED)

    for k in tl.static_range(WIDTH + 1):
        address = partials + (block.chunk.to(tl.int64) * (WIDTH + 1) + k) * channels + block.channel
        share = tl.sum(shares[k], 0 if PLAN.channel_last else 1, keep_dims=True)
        tl.store(address, share, block.is_channel)


@triton.jit(do_not_specialize=[*_VARYING, "out_batch", "out_pitch"])
def forward_kernel(
    x: tl.tensor, x_batch: tl.int64, x_pitch: tl.int64,
    out: tl.tensor, out_batch: tl.int64, out_pitch: tl.int64,
    weight: tl.tensor, bias: tl.tensor, seq_idx: tl.tensor, initial: tl.tensor,
    channels: tl.int32, length: tl.int32, is_aligned: tl.int32,
    PLAN: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    for aligned in tl.static_range(2):
        if (is_aligned if ALIGNED is None else ALIGNED) == aligned:
            xs, outs = (x, x_batch, x_pitch), (out, out_batch, out_pitch)
            _forward(xs, outs, weight, bias, seq_idx, initial, channels, length, PLAN, aligned)


@triton.jit(do_not_specialize=[*_VARYING, "dout_batch", "dout_pitch", "dx_batch", "dx_pitch"])
def backward_kernel(
    x: tl.tensor, x_batch: tl.int64, x_pitch: tl.int64,
    dout: tl.tensor, dout_batch: tl.int64, dout_pitch: tl.int64,
    dx: tl.tensor, dx_batch: tl.int64, dx_pitch: tl.int64,
    weight: tl.tensor, bias: tl.tensor, seq_idx: tl.tensor, initial: tl.tensor,
    unpadded_lengths: tl.tensor, dfinal: tl.tensor, dinitial: tl.tensor, partials: tl.tensor,
    channels: tl.int32, length: tl.int32, is_aligned: tl.int32,
    PLAN: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    for aligned in tl.static_range(2):
        if (is_aligned if ALIGNED is None else ALIGNED) == aligned:
            large = (x, x_batch, x_pitch), (dout, dout_batch, dout_pitch), (dx, dx_batch, dx_pitch)
            small = weight, bias, seq_idx, initial, unpadded_lengths, dfinal, dinitial
            _backward(*large, *small, partials, channels, length, PLAN, aligned)
