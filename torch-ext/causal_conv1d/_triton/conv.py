"""The forward and backward kernels.

Each run reads the steps around it again, from the cache, so a tensor leaves memory once. States
are contiguous (row, column, channel), and `seq_idx` is contiguous (row, step).
"""

# Triton builds a tuple by appending, and takes no annotation on one.
# mypy: disable-error-code="assignment, var-annotated"
from __future__ import annotations

import triton
import triton.language as tl

from .taps import activate, activation_gradient, load_filter
from .tile import Lanes, lines_of, load_tile, own_lanes, store_tile

# Whatever can change with the length is left unspecialised, so that a new one compiles nothing.
# In channel-first that includes alignment: `ALIGNED` is then None, and the kernel has two bodies.
_VARYING = ["channels", "length", "is_aligned", "seq_idx", "x_row", "x_pitch"]


@triton.jit
def _state_at(states: tl.tensor, column: tl.tensor, lanes: Lanes, PLAN: tl.constexpr) -> tl.tuple:
    """The address of a column of the row's state, and whether there is such a column."""
    address = states + (lanes.row * PLAN.history + column) * lanes.channels + lanes.channel
    return address, lanes.is_channel & (column >= 0) & (column < PLAN.history)


@triton.jit
def _load_state(
    states: tl.tensor, column: tl.tensor, lanes: Lanes, PLAN: tl.constexpr
) -> tl.tensor:
    address, exists = _state_at(states, column, lanes, PLAN)
    return tl.load(address, exists, 0.0).to(tl.float32)


@triton.jit
def _load_inputs(
    x: tl.tuple,
    seq_idx: tl.tensor,
    initial: tl.tensor,
    time: tl.tensor,
    lanes: Lanes,
    END: tl.constexpr,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tuple:
    """Returns the values and the ids, if any, of the steps from the history up to `time + END`."""
    HISTORY: tl.constexpr = PLAN.history
    columns = load_tile(x, time, lanes, HISTORY, END, PLAN, ALIGNED)
    values, ids = (), ()
    for i in tl.static_range(HISTORY + END):
        value, step = columns[i], time + (i - HISTORY)
        if initial is not None and i < HISTORY:
            value = tl.where(step < 0, _load_state(initial, time + i, lanes, PLAN), value)
        values += (value,)
        if seq_idx is not None:
            # The initial state carries the first id, and steps past the end are padding.
            address = seq_idx + lanes.row * lanes.length + tl.maximum(step, 0)
            ids += (tl.load(address, step < lanes.length, -1),)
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
    x: tl.tuple,
    out: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    seq_idx: tl.tensor,
    initial: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    RUN: tl.constexpr = PLAN.run
    lanes = own_lanes(channels, length, PLAN, ALIGNED)
    x_lines, out_lines = lines_of(x, lanes, PLAN, ALIGNED), lines_of(out, lanes, PLAN, ALIGNED)
    taps, offset = load_filter(weight, bias, lanes.channel, lanes.is_channel, PLAN.width)
    tile = lanes.first_tile
    while tile < lanes.end_tile:
        time = tile * (PLAN.runs * RUN) + lanes.runs
        tile += 1
        values, ids = _load_inputs(x_lines, seq_idx, initial, time, lanes, RUN, PLAN, ALIGNED)
        results = ()
        for step in tl.static_range(RUN):
            result = activate(_sum_at(values, ids, taps, offset, step, PLAN), PLAN.activation)
            if seq_idx is not None:
                result = tl.where(ids[step + PLAN.history] >= 0, result, 0.0)
            results += (result,)
        store_tile(out_lines, time, lanes, results, PLAN, ALIGNED)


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
    x: tl.tuple,
    dout: tl.tuple,
    dx: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    seq_idx: tl.tensor,
    initial: tl.tensor,
    dfinal: tl.tensor,
    dinitial: tl.tensor,
    partials: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Writes its share of dweight and dbias to `partials`, (strip, width + 1, channel)."""
    RUN: tl.constexpr = PLAN.run
    WIDTH: tl.constexpr = PLAN.width
    HISTORY: tl.constexpr = PLAN.history
    # A run's inputs reach this many outputs.
    REACH: tl.constexpr = RUN + HISTORY
    lanes = own_lanes(channels, length, PLAN, ALIGNED)
    x_lines, dx_lines = lines_of(x, lanes, PLAN, ALIGNED), lines_of(dx, lanes, PLAN, ALIGNED)
    dout_lines = lines_of(dout, lanes, PLAN, ALIGNED)
    taps, offset = load_filter(weight, bias, lanes.channel, lanes.is_channel, WIDTH)
    shares = (tl.full((lanes.runs + lanes.channel).shape, 0.0, tl.float32),) * (WIDTH + 1)

    tile = lanes.first_tile
    while tile < lanes.end_tile:
        time = tile * (PLAN.runs * RUN) + lanes.runs
        tile += 1
        values, ids = _load_inputs(x_lines, seq_idx, initial, time, lanes, REACH, PLAN, ALIGNED)
        douts = load_tile(dout_lines, time, lanes, 0, REACH, PLAN, ALIGNED)
        dsums, is_real = (), ()
        for step in tl.static_range(REACH):
            is_real += (time < length - step if seq_idx is None else ids[step + HISTORY] >= 0,)
            total = _sum_at(values, ids, taps, offset, step, PLAN)
            dsum = activation_gradient(total, douts[step], PLAN.activation)
            dsums += (tl.where(is_real[step], dsum, 0.0),)

        grown = ()
        for k in tl.static_range(WIDTH + 1):
            share = shares[k]
            for step in tl.static_range(RUN):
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
        for step in tl.static_range(0 if dinitial is None else -HISTORY, RUN):
            result = _input_gradient(dsums, ids, taps, step, PLAN)
            if dfinal is not None:
                result += _load_state(dfinal, time + (step + HISTORY) - length, lanes, PLAN)
            if step >= 0:
                results += (result,)
            else:
                address, exists = _state_at(dinitial, time + (step + HISTORY), lanes, PLAN)
                tl.store(address, result, exists & (time == 0))
        store_tile(dx_lines, time, lanes, results, PLAN, ALIGNED)

    for k in tl.static_range(WIDTH + 1):
        address = partials + (lanes.strip.to(tl.int64) * (WIDTH + 1) + k) * channels + lanes.channel
        share = tl.sum(shares[k], 0 if PLAN.channel_last else 1, keep_dims=True)
        tl.store(address, share, lanes.is_channel)


@triton.jit(do_not_specialize=[*_VARYING, "out_row", "out_pitch"])
def forward_kernel(
    x: tl.tensor,
    x_row: tl.int64,
    x_pitch: tl.int64,
    out: tl.tensor,
    out_row: tl.int64,
    out_pitch: tl.int64,
    weight: tl.tensor,
    bias: tl.tensor,
    seq_idx: tl.tensor,
    initial: tl.tensor,
    channels: tl.int32,
    length: tl.int32,
    is_aligned: tl.int32,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    for aligned in tl.static_range(2):
        if (is_aligned if ALIGNED is None else ALIGNED) == aligned:
            _forward(
                (x, x_row, x_pitch),
                (out, out_row, out_pitch),
                weight,
                bias,
                seq_idx,
                initial,
                channels,
                length,
                PLAN,
                aligned,
            )


@triton.jit(do_not_specialize=[*_VARYING, "dout_row", "dout_pitch", "dx_row", "dx_pitch"])
def backward_kernel(
    x: tl.tensor,
    x_row: tl.int64,
    x_pitch: tl.int64,
    dout: tl.tensor,
    dout_row: tl.int64,
    dout_pitch: tl.int64,
    dx: tl.tensor,
    dx_row: tl.int64,
    dx_pitch: tl.int64,
    weight: tl.tensor,
    bias: tl.tensor,
    seq_idx: tl.tensor,
    initial: tl.tensor,
    dfinal: tl.tensor,
    dinitial: tl.tensor,
    partials: tl.tensor,
    channels: tl.int32,
    length: tl.int32,
    is_aligned: tl.int32,
    PLAN: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    for aligned in tl.static_range(2):
        if (is_aligned if ALIGNED is None else ALIGNED) == aligned:
            _backward(
                (x, x_row, x_pitch),
                (dout, dout_row, dout_pitch),
                (dx, dx_row, dx_pitch),
                weight,
                bias,
                seq_idx,
                initial,
                dfinal,
                dinitial,
                partials,
                channels,
                length,
                PLAN,
                aligned,
            )
