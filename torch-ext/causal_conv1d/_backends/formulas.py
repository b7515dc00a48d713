"""The convolution in PyTorch's own ops: for any device, differentiable, and free of host syncs.

Arguments are already checked. Results are float32, or float64 where an input is, and in any layout.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.activations import GRADIENTS, IDENTITY, VALUES
from .._core.calls import Backward, Conv, PoolCall, VarlenStates
from .._core.modes import is_known
from .._core.results import Gradients
from .boundaries import offsets_are_wrong, safe_offsets, unpadded_lengths
from .timeline import Batched, concatenate, nan_where, select, timeline_for, zero_columns


def precision(*tensors: Tensor | None) -> torch.dtype:
    is_double = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if is_double else torch.float32


def taps(call: Conv | PoolCall, dtype: torch.dtype) -> list[tuple[int, Tensor]]:
    """Each tap's lag and its contiguous (channels, 1) weights, oldest first."""
    width = call.weight.shape[1]
    columns = call.weight.t().to(dtype).contiguous().unsqueeze(2)
    return [((width - 1 - k) * call.dilation, columns[k]) for k in range(width)]


def tap_sums(call: Conv | PoolCall, timeline: Batched, inputs: Tensor) -> Tensor:
    sums = inputs.new_zeros(()) if call.bias is None else call.bias.to(inputs.dtype).unsqueeze(1)
    for lag, tap in taps(call, inputs.dtype):
        sums = torch.addcmul(sums, tap, select(timeline.mask(lag), timeline.shifted(inputs, lag)))
    return sums


def grouped_sums(call: Conv, timeline: Batched, inputs: Tensor) -> Tensor:
    """`tap_sums` of an unpacked float32 call as one op, for which an exporter has a kernel."""
    weight, bias = call.weight.float()[:, None], None if call.bias is None else call.bias.float()
    return torch.conv1d(inputs, weight, bias, dilation=call.dilation, groups=weight.shape[0])


def activate(sums: Tensor, activation: int, in_place: bool = False) -> Tensor:
    return sums if activation == IDENTITY else VALUES[activation](sums, in_place)


def final_states(call: Conv) -> Tensor:
    """Alone, for a call with tokens or without `seq_idx`. It reads only the last steps of `x`."""
    x, history, dtype = call.x, call.history(), precision(call.x, call.initial_states)
    timeline, tokens = Batched(history), x[..., max(x.shape[2] - history, 0) :]
    if call.seq_idx is not None:
        begins = (unpadded_lengths(call.seq_idx) - history).clamp(min=0)
        steps = begins + torch.arange(tokens.shape[2], device=x.device)
        timeline = Batched(history, call.seq_idx.gather(1, steps))
        tokens = x.gather(2, steps.unsqueeze(1).expand_as(tokens))
    return timeline.last_states(timeline.join(call.initial_states, tokens.to(dtype)))


def conv(call: Conv, with_final: bool, sums: Any = tap_sums) -> tuple[Tensor, Tensor | None]:
    """Returns the output and the final states."""
    dtype = precision(call.x, call.weight, call.bias, call.initial_states)
    timeline = timeline_for(call, has_states=with_final or call.initial_states is not None)
    inputs = timeline.join(call.initial_states, call.x.to(dtype))
    out = activate(sums(call, timeline, inputs), call.activation)
    out = timeline.tokens(select(timeline.mask(0), out))
    states = timeline.last_states(inputs) if with_final else None
    if call.cu_seqlens is None or call.seq_idx is not None:
        return out, states
    is_wrong = offsets_are_wrong(call.cu_seqlens, call.x.shape[2])
    return nan_where(is_wrong, out), None if states is None else nan_where(is_wrong, states)


def gradients(backward: Backward) -> Gradients:
    """Written out, as autograd is off inside an op and would keep a copy of `x` for each tap."""
    call, (dout,), dfinal = backward.forward(), backward.douts, backward.dfinal_states
    dtype = precision(call.x, call.weight, call.bias, call.initial_states, dfinal)
    has_states = backward.with_dinitial or call.initial_states is not None or dfinal is not None
    timeline = timeline_for(call, has_states)
    inputs = timeline.join(call.initial_states, call.x.to(dtype))

    dsums = select(timeline.mask(0), timeline.outputs(dout.to(dtype)))
    if call.activation != IDENTITY:
        sums = select(timeline.mask(0), tap_sums(call, timeline, inputs))
        dsums = GRADIENTS[call.activation](sums, dsums)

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
        timeline.first_states(dinputs) if backward.with_dinitial else None,
    )


def varlen_states(call: VarlenStates) -> Tensor:
    """Only copies, so the result has the dtype of `x`, and channel stride 1."""
    x, cu_seqlens, state_len = call
    offsets = safe_offsets(cu_seqlens, x.shape[0])
    tokens = offsets[1:, None] + torch.arange(-state_len, 0, device=x.device)
    if is_known(x.shape[0] == 0):
        x = torch.nn.functional.pad(x, (0, 0, 0, 1))
    states = x.index_select(0, tokens.clamp(min=0).flatten()).view(*tokens.shape, x.shape[1])
    states = select((tokens >= offsets[:-1, None]).unsqueeze(2), states)
    return nan_where(offsets_are_wrong(cu_seqlens, call.x.shape[0]), states).transpose(1, 2)
