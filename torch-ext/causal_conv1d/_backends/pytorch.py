"""The PyTorch backend: the formulas, rounded once into the results of the ops."""

import torch
from torch import Tensor

from .._core.calls import Conv, PoolCall, VarlenStates
from .._core.results import Gradients
from . import fake, formulas, pool_formulas


def _convolve_in_place(conv: Conv) -> Tensor:
    """For a batch with no boundaries. Time goes by passes over memory, and this makes the fewest.

    A 16-bit F.conv1d would round before the activation, and a float32 one may use TF32.
    """
    dtype = formulas.precision(conv.x, conv.weight, conv.bias, conv.initial_states)
    x, length, history = conv.x.to(dtype), conv.x.shape[2], conv.history()
    bias = x.new_zeros(()) if conv.bias is None else conv.bias.to(dtype).unsqueeze(1)
    *older, (_, newest) = formulas.taps(conv, dtype)
    sums = torch.addcmul(bias, x, newest, out=torch.empty_like(conv.x, dtype=dtype))
    for lag, tap in older:
        sums[..., lag:].addcmul_(x[..., : max(length - lag, 0)], tap)
        if conv.initial_states is not None:
            sums[..., :lag].addcmul_(conv.initial_states[..., history - lag :][..., :length], tap)
    return formulas.activate(sums, conv.activation, in_place=True).to(conv.x.dtype)


def forward(conv: Conv) -> Tensor:
    with_final = conv.final_states_out is not None
    if conv.seq_idx is None and conv.cu_seqlens is None:
        out = _convolve_in_place(conv)
        final_states = formulas.final_states(conv) if with_final else None
    else:
        values, final_states = formulas.conv(conv, with_final)
        out = torch.empty_like(conv.x).copy_(values)
    if conv.final_states_out is not None and final_states is not None:
        conv.final_states_out.copy_(final_states)
    return out


def backward(conv: Conv, dout: Tensor, dfinal_states: Tensor | None, *results: Tensor) -> None:
    with_dinitial = Gradients(*results).dinitial_states is not None
    for result, value in zip(results, formulas.gradients(conv, dout, dfinal_states, with_dinitial)):
        if result is not None and value is not None:
            result.copy_(value)


def update(call: PoolCall) -> Tensor:
    return torch.empty_like(call.x).copy_(pool_formulas.run(call))


prefill = draft = update


def varlen_states(call: VarlenStates) -> Tensor:
    return fake.varlen_states(call).copy_(formulas.varlen_states(call))
