"""The PyTorch backend: the formulas, rounded once into the results of the ops."""

import torch
from torch import Tensor

from .._core.calls import Backward, Conv, PoolCall, VarlenStates
from .._core.results import Gradients
from . import formulas, pool_formulas


def _convolve_in_place(conv: Conv, out: Tensor) -> Tensor:
    """For a batch with no boundaries. Time goes by passes over memory, and this makes the fewest.

    A 16-bit F.conv1d would round before the activation, and a float32 one may use TF32.
    """
    dtype = formulas.precision(conv.x, conv.weight, conv.bias, conv.initial_states)
    x, length, history = conv.x.to(dtype), conv.x.shape[2], conv.history()
    bias = x.new_zeros(()) if conv.bias is None else conv.bias.to(dtype).unsqueeze(1)
    *older, (_, newest) = formulas.taps(conv, dtype)
    sums = out if out.dtype == dtype else torch.empty_like(out, dtype=dtype)
    torch.addcmul(bias, x, newest, out=sums)
    for lag, tap in older:
        sums[..., lag:].addcmul_(x[..., : max(length - lag, 0)], tap)
        if conv.initial_states is not None:
            sums[..., :lag].addcmul_(conv.initial_states[..., history - lag :][..., :length], tap)
    return formulas.activate(sums, conv.activation, in_place=True)


def forward(conv: Conv, out: Tensor) -> None:
    with_final = conv.final_states_out is not None
    if conv.seq_idx is None and conv.cu_seqlens is None:
        values = _convolve_in_place(conv, out)
        final_states = formulas.final_states(conv) if with_final else None
    else:
        values, final_states = formulas.conv(conv, with_final)
    out.copy_(values)
    if conv.final_states_out is not None and final_states is not None:
        conv.final_states_out.copy_(final_states)


def backward(call: Backward, results: Gradients) -> None:
    for result, value in zip(results, formulas.gradients(call)):
        if result is not None and value is not None:
            result.copy_(value)


def update(call: PoolCall, out: Tensor) -> None:
    out.copy_(pool_formulas.run(call))


prefill = draft = update


def varlen_states(call: VarlenStates, out: Tensor) -> None:
    out.copy_(formulas.varlen_states(call))
