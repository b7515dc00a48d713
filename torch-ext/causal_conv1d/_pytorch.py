"""The PyTorch backend: the formulas, rounded once into the results of the five ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _formulas
from ._tensors import Inputs, new_states


def forward(*arguments: Any) -> Tensor:
    inputs = Inputs(*arguments[:6])
    final_states_out, activation, dilation = arguments[6:]
    out, final_states = _formulas.conv(inputs, final_states_out is not None, activation, dilation)
    if final_states_out is not None:
        final_states_out.copy_(final_states)
    return torch.empty_like(inputs.x).copy_(out)


def backward(*arguments: Any) -> None:
    inputs = Inputs(*arguments[:6])
    dout, dfinal_states, *results, activation, dilation = arguments[6:]
    with_dinitial = results[-1] is not None
    values = _formulas.gradients(inputs, dout, dfinal_states, with_dinitial, activation, dilation)
    for result, value in zip(results, values):
        if result is not None:
            result.copy_(value)


def update(x: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x).copy_(_formulas.update(x, *arguments))


def prefill(x: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x).copy_(_formulas.prefill(x, *arguments))


def varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    states = new_states(x, cu_seqlens.shape[0] - 1, state_len, x.dtype)
    return states.copy_(_formulas.varlen_states(x, cu_seqlens, state_len))
