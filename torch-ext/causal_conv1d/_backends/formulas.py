"""Every operation in PyTorch's own ops: for any device, differentiable, and free of host syncs.

Arguments are already checked. Results are float32, or float64 where an input is, and in any layout.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments import RELU, SILU, Conv, Prefill, Update, VarlenStates
from .._results import Gradients
from .._torch.modes import is_exporting_onnx, is_known
from .timeline import Batched, Varlen, concatenate, safe_offsets, select, timeline_for, zero_columns


def precision(*tensors: Tensor | None) -> torch.dtype:
    is_double = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double else torch.float32


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)


def taps(call: Conv | Update | Prefill, dtype: torch.dtype) -> list[tuple[int, Tensor]]:
    """Each tap's lag and its contiguous (channels, 1) weights, oldest first."""
    width = call.weight.shape[1]
    columns = call.weight.t().to(dtype).contiguous().unsqueeze(2)
    return [((width - 1 - k) * call.dilation, columns[k]) for k in range(width)]


def _sums(call: Conv | Update | Prefill, timeline: Batched, inputs: Tensor) -> Tensor:
    sums = inputs.new_zeros(()) if call.bias is None else call.bias.to(inputs.dtype).unsqueeze(1)
    for lag, tap in taps(call, inputs.dtype):
        sums = torch.addcmul(sums, tap, select(timeline.mask(lag), timeline.shifted(inputs, lag)))
    return select(timeline.mask(0), sums)


def activate(sums: Tensor, activation: int, in_place: bool = False) -> Tensor:
    """Every activation keeps the 0 of padding."""
    if activation == SILU:
        return torch.nn.functional.silu(sums, in_place)
    return torch.nn.functional.relu(sums, in_place) if activation == RELU else sums


def ending(call: Conv) -> tuple[Batched, Tensor]:
    """The timeline and tokens of the last steps, on which a batch's final states depend."""
    begin = max(call.x.shape[2] - call.history(), 0)
    seq_idx = None if call.seq_idx is None else call.seq_idx[:, begin:]
    return Batched(call.history(), seq_idx), call.x[..., begin:]


def final_states(call: Conv) -> Tensor:
    """Alone, for a call without `cu_seqlens`."""
    dtype, (timeline, tokens) = precision(call.x, call.initial_states), ending(call)
    return timeline.last_states(timeline.join(_cast(call.initial_states, dtype), tokens.to(dtype)))


def conv(call: Conv, with_final: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the output and the final states."""
    dtype = precision(call.x, call.weight, call.bias, call.initial_states)
    timeline = timeline_for(call, has_states=with_final or call.initial_states is not None)
    inputs = timeline.join(_cast(call.initial_states, dtype), call.x.to(dtype))
    out = activate(timeline.tokens(_sums(call, timeline, inputs)), call.activation)
    return out, timeline.last_states(inputs) if with_final else None


def gradients(call: Conv, dout: Tensor, dfinal: Tensor | None, with_dinitial: bool) -> Gradients:
    """Written out, as autograd is off inside an op and would keep a copy of `x` for each tap."""
    dtype = precision(call.x, call.weight, call.bias, call.initial_states, dfinal)
    has_states = with_dinitial or call.initial_states is not None or dfinal is not None
    timeline = timeline_for(call, has_states)
    inputs = timeline.join(_cast(call.initial_states, dtype), call.x.to(dtype))

    dsums = select(timeline.mask(0), timeline.outputs(dout.to(dtype)))
    if call.activation == SILU:
        sums = _sums(call, timeline, inputs)
        sigmoid = sums.sigmoid()
        dsums = dsums * sigmoid * (1 + sums * (1 - sigmoid))
    elif call.activation == RELU:
        dsums = torch.where(_sums(call, timeline, inputs) <= 0, 0.0, dsums)

    # Each input gathers from the outputs that read it, which lie `lag` positions later.
    margin = zero_columns(dsums, call.history())
    readers = concatenate(margin, dsums, margin, like=inputs)
    dinputs, dtaps = inputs.new_zeros(()), []
    for lag, tap in taps(call, dtype):
        mask = timeline.mask(lag)
        products = select(mask, dsums) * select(mask, timeline.shifted(inputs, lag))
        dtaps.append(products.sum((0, 2)))
        if mask is not None:
            mask = torch.nn.functional.pad(mask, (call.history() - lag, lag))
        dinputs = torch.addcmul(dinputs, tap, select(mask, readers.narrow(2, lag, inputs.shape[2])))
    if dfinal is not None:
        dinputs = timeline.add_last_states(dinputs, dfinal.to(dtype))
    return Gradients(
        timeline.tokens(timeline.shifted(dinputs, 0)),
        torch.stack(dtaps, 1),
        None if call.bias is None else dsums.sum((0, 2)),
        timeline.first_states(dinputs) if with_dinitial else None,
    )


class _Slots:
    """The slots of a pool that a call's sequences use."""

    def __init__(self, pool: Tensor, indices: Tensor | None, count: int, dtype: torch.dtype):
        self._sequences = torch.arange(count, device=pool.device)
        slots = self._sequences if indices is None else indices.long()
        self.is_live = (slots >= 0) & (slots < pool.shape[0])
        # The output of a sequence that is not live.
        self.filler = torch.where(slots < 0, 0.0, torch.nan).to(dtype)
        self._pool = pool.new_zeros(1, *pool.shape[1:]) if is_known(pool.shape[0] == 0) else pool
        self._slots = slots.clamp(0, self._pool.shape[0] - 1)
        self.states = self._pool.detach().index_select(0, self._slots).to(dtype)

    def write(self, states: Tensor, is_written: Tensor) -> None:
        """Skipping sequences would need a sync, so they repeat one that is written, if any is."""
        if is_known(states.numel() == 0):
            return
        states = torch.where(is_written[:, None, None], states, self.states)
        sources = torch.where(is_written, self._sequences, is_written.int().argmax())
        # The TorchScript tracer, which the older ONNX exporter uses, loses a write to an alias.
        pool = self._pool if is_exporting_onnx() else self._pool.detach()
        pool[self._slots[sources]] = states.detach()[sources].to(self._pool.dtype)


def _rotate(states: Tensor, first: Tensor) -> Tensor:
    """Starts each state at its column `first`."""
    columns = torch.arange(states.shape[2], device=states.device)
    order = (first[:, None, None] + columns) % max(states.shape[2], 1)
    return states.gather(2, order.expand(states.shape))


def update(call: Update) -> Tensor:
    x, pool, counts = call.x, call.conv_state, call.cache_seqlens
    dtype = precision(x, pool, call.weight, call.bias)
    tokens = x.to(dtype) if x.dim() == 3 else x.to(dtype).unsqueeze(2)
    slots = _Slots(pool, call.conv_state_indices, x.shape[0], dtype)
    timeline = Batched(pool.shape[2])
    # Reduced first, so that adding to it cannot overflow.
    oldest = None if counts is None else counts.long() % max(timeline.columns, 1)
    states = slots.states if oldest is None else _rotate(slots.states, oldest)
    inputs = timeline.join(states, tokens)
    latest = timeline.last_states(inputs)
    if oldest is not None:
        latest = _rotate(latest, -oldest - tokens.shape[2])
    slots.write(latest, slots.is_live)

    out = activate(_sums(call, timeline, inputs), call.activation)
    out = torch.where(slots.is_live[:, None, None], out, slots.filler[:, None, None])
    return out if x.dim() == 3 else out.squeeze(2)


def prefill(call: Prefill) -> Tensor:
    x, pool, flags = call.x, call.conv_state, call.has_initial_state
    dtype = precision(x, pool, call.weight, call.bias)
    timeline = Varlen(pool.shape[2], call.cu_seqlens, x.shape[2])
    slots = _Slots(pool, call.conv_state_indices, timeline.sequences, dtype)
    is_read = None if flags is None else flags.bool()[:, None, None]
    inputs = timeline.join(select(is_read, slots.states), x.to(dtype))
    has_tokens = timeline.offsets[1:] > timeline.offsets[:-1]
    slots.write(timeline.last_states(inputs), slots.is_live & has_tokens)

    def of_tokens(values: Tensor) -> Tensor:
        """Padding counts as one more sequence, with a value of 0."""
        return torch.nn.functional.pad(values, (0, 1))[timeline.sequence_of]

    out = activate(timeline.tokens(_sums(call, timeline, inputs)), call.activation)
    return torch.where(of_tokens(slots.is_live), out, of_tokens(slots.filler))


def varlen_states(call: VarlenStates) -> Tensor:
    """Only copies, so the result has the dtype of `x`, and channel stride 1."""
    x, cu_seqlens, state_len = call
    offsets = safe_offsets(cu_seqlens, x.shape[0])
    tokens = offsets[1:, None] + torch.arange(-state_len, 0, device=x.device)
    if is_known(x.shape[0] == 0):
        x = torch.nn.functional.pad(x, (0, 0, 0, 1))
    states = x.index_select(0, tokens.clamp(min=0).flatten()).view(*tokens.shape, x.shape[1])
    return select((tokens >= offsets[:-1, None]).unsqueeze(2), states).transpose(1, 2)
