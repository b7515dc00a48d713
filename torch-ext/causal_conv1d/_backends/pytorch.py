"""The PyTorch backend: the formulas, rounded once into the results of the five ops."""

from __future__ import annotations

import torch
from torch import Tensor

from .._arguments import Conv, Prefill, Update, VarlenStates
from .._results import Gradients
from . import fake, formulas


def forward(conv: Conv, final_states_out: Tensor | None) -> Tensor:
    out, final_states = formulas.conv(conv, final_states_out is not None)
    if final_states_out is not None and final_states is not None:
        final_states_out.copy_(final_states)
    return torch.empty_like(conv.x).copy_(out)


def backward(conv: Conv, dout: Tensor, dfinal_states: Tensor | None, *results: Tensor) -> None:
    with_dinitial = Gradients(*results).dinitial_states is not None
    for result, value in zip(results, formulas.gradients(conv, dout, dfinal_states, with_dinitial)):
        if result is not None and value is not None:
            result.copy_(value)


def update(call: Update) -> Tensor:
    return torch.empty_like(call.x).copy_(formulas.update(call))


def prefill(call: Prefill) -> Tensor:
    return torch.empty_like(call.x).copy_(formulas.prefill(call))


def varlen_states(call: VarlenStates) -> Tensor:
    return fake.varlen_states(call).copy_(formulas.varlen_states(call))
