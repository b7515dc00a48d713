"""Every operation in PyTorch's own ops: for any device, differentiable, and free of host syncs.

Arguments are already checked. Results are float32, or float64 where an input is, and in any layout.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ._checks import RELU, SILU
from ._tensors import Gradients, Inputs
from ._timeline import Ragged, Rows, safe_offsets, select, timeline_for


def _precision(*tensors: Tensor | None) -> torch.dtype:
    is_double = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double else torch.float32


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def _taps(weight: Tensor, dilation: int) -> list[tuple[int, Tensor]]:
    """Each tap's lag and its (channels, 1) weights, oldest first."""
    width = weight.shape[1]
    return [((width - 1 - k) * dilation, weight[:, k : k + 1]) for k in range(width)]


def _sums(
    timeline: Rows, line: Tensor, weight: Tensor, bias: Tensor | None, dilation: int
) -> Tensor:
    sums = line.new_zeros(()) if bias is None else bias.to(line.dtype).unsqueeze(1)
    for lag, tap in _taps(weight.to(line.dtype), dilation):
        sums = torch.addcmul(sums, tap, select(timeline.counts(lag), timeline.shifted(line, lag)))
    return select(timeline.counts(0), sums)


def _activate(sums: Tensor, activation: int) -> Tensor:
    """Every activation keeps the 0 of padding."""
    if activation == SILU:
        return torch.nn.functional.silu(sums)
    return sums.relu() if activation == RELU else sums


def conv(
    inputs: Inputs,
    with_final: bool,
    activation: int,
    dilation: int,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and the final states."""
    x, weight, bias, seq_idx, cu_seqlens, initial_states = inputs
    dtype = _precision(x, weight, bias, initial_states)
    has_states = with_final or initial_states is not None
    history = (weight.shape[1] - 1) * dilation
    timeline = timeline_for(history, x.shape[2], seq_idx, cu_seqlens, has_states)
    line = timeline.join(_cast(initial_states, dtype), x.to(dtype))
    out = _activate(timeline.tokens(_sums(timeline, line, weight, bias, dilation)), activation)
    return out, timeline.last_states(line) if with_final else None


def gradients(
    inputs: Inputs,
    dout: Tensor,
    dfinal_states: Tensor | None,
    with_dinitial: bool,
    activation: int,
    dilation: int,
) -> Gradients:
    """Written out, as autograd is off inside an op and would keep a copy of `x` for each tap."""
    x, weight, bias, seq_idx, cu_seqlens, initial_states = inputs
    dtype = _precision(x, weight, bias, initial_states, dfinal_states)
    has_states = with_dinitial or initial_states is not None or dfinal_states is not None
    history = (weight.shape[1] - 1) * dilation
    timeline = timeline_for(history, x.shape[2], seq_idx, cu_seqlens, has_states)
    line = timeline.join(_cast(initial_states, dtype), x.to(dtype))

    dsums = select(timeline.counts(0), timeline.shifted(timeline.join(None, dout.to(dtype)), 0))
    if activation == SILU:
        sums = _sums(timeline, line, weight, bias, dilation)
        sigmoid = sums.sigmoid()
        dsums = dsums * sigmoid * (1 + sums * (1 - sigmoid))
    elif activation == RELU:
        dsums = torch.where(_sums(timeline, line, weight, bias, dilation) <= 0, 0.0, dsums)

    dline = torch.zeros_like(line)
    dtaps = []
    for lag, tap in _taps(weight.to(dtype), dilation):
        counts = timeline.counts(lag)
        dvalues = select(counts, dsums)
        dtaps.append((dvalues * select(counts, timeline.shifted(line, lag))).sum((0, 2)))
        dline = dline + torch.nn.functional.pad(dvalues * tap, (history - lag, lag))
    if dfinal_states is not None:
        dline = timeline.add_last_states(dline, dfinal_states.to(dtype))
    return Gradients(
        timeline.tokens(timeline.shifted(dline, 0)),
        torch.stack(dtaps, 1),
        None if bias is None else dsums.sum((0, 2)),
        timeline.first_states(dline) if with_dinitial else None,
    )


class _Slots:
    """The slots of a pool that a call's sequences use."""

    def __init__(self, pool: Tensor, indices: Tensor | None, count: int, dtype: torch.dtype):
        self._rows = torch.arange(count, device=pool.device)
        slots = self._rows if indices is None else indices.long()
        self.is_live = (slots >= 0) & (slots < pool.shape[0])
        # The output of a sequence that is not live.
        self.filler = torch.where(slots < 0, 0.0, torch.nan).to(dtype)
        self._pool = pool if pool.shape[0] > 0 else pool.new_zeros(1, *pool.shape[1:])
        self._slots = slots.clamp(0, self._pool.shape[0] - 1)
        self.states = self._pool.detach().index_select(0, self._slots).to(dtype)

    def write(self, states: Tensor, is_written: Tensor) -> None:
        """Leaving rows out would need a sync, so they repeat a row that is written, if any is."""
        if states.numel() == 0:
            return
        states = torch.where(is_written[:, None, None], states, self.states)
        rows = torch.where(is_written, self._rows, is_written.int().argmax())
        self._pool.detach()[self._slots[rows]] = states.detach()[rows].to(self._pool.dtype)


def _rotate(states: Tensor, first: Tensor) -> Tensor:
    """Starts each row at its column `first`."""
    columns = torch.arange(states.shape[2], device=states.device)
    order = (first[:, None, None] + columns) % max(states.shape[2], 1)
    return states.gather(2, order.expand(states.shape))


def update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
    activation: int,
    dilation: int,
) -> Tensor:
    dtype = _precision(x, conv_state, weight, bias)
    tokens = x.to(dtype) if x.dim() == 3 else x.to(dtype).unsqueeze(2)
    slots = _Slots(conv_state, conv_state_indices, x.shape[0], dtype)
    timeline = Rows(conv_state.shape[2])
    # Reduced first, so that adding to it cannot overflow.
    oldest = None if cache_seqlens is None else cache_seqlens.long() % max(timeline.columns, 1)
    line = timeline.join(slots.states if oldest is None else _rotate(slots.states, oldest), tokens)
    latest = timeline.last_states(line)
    if oldest is not None:
        latest = _rotate(latest, -oldest - tokens.shape[2])
    slots.write(latest, slots.is_live)

    out = _activate(_sums(timeline, line, weight, bias, dilation), activation)
    out = torch.where(slots.is_live[:, None, None], out, slots.filler[:, None, None])
    return out if x.dim() == 3 else out.squeeze(2)


def prefill(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor,
    conv_state_indices: Tensor | None,
    has_initial_state: Tensor | None,
    activation: int,
    dilation: int,
) -> Tensor:
    dtype = _precision(x, conv_state, weight, bias)
    timeline = Ragged(conv_state.shape[2], cu_seqlens, x.shape[2])
    slots = _Slots(conv_state, conv_state_indices, timeline.sequences, dtype)
    is_read = None if has_initial_state is None else has_initial_state.bool()[:, None, None]
    line = timeline.join(select(is_read, slots.states), x.to(dtype))
    slots.write(timeline.last_states(line), slots.is_live & (timeline.offsets.diff() > 0))

    def of_tokens(values: Tensor) -> Tensor:
        """Padding counts as one more sequence, with a value of 0."""
        return torch.nn.functional.pad(values, (0, 1))[timeline.sequence_of]

    out = _activate(timeline.tokens(_sums(timeline, line, weight, bias, dilation)), activation)
    return torch.where(of_tokens(slots.is_live), out, of_tokens(slots.filler))


def varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """Only copies, so the result has the dtype of `x`, and channel stride 1."""
    offsets = safe_offsets(cu_seqlens, x.shape[0])
    rows = offsets[1:, None] + torch.arange(-state_len, 0, device=x.device)
    if x.shape[0] == 0:
        x = torch.nn.functional.pad(x, (0, 0, 0, 1))
    states = x.index_select(0, rows.clamp(min=0).flatten()).view(*rows.shape, x.shape[1])
    return select((rows >= offsets[:-1, None]).unsqueeze(2), states).transpose(1, 2)
