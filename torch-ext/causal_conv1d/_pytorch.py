"""The PyTorch backend: the formulas, rounded once into the results of the five ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _formulas
from ._tensors import Inputs, new_states, with_flat_inputs


@with_flat_inputs
def forward(
    inputs: Inputs, final_states_out: Tensor | None, activation: int, dilation: int
) -> Tensor:
    out, final_states = _formulas.conv(inputs, final_states_out is not None, activation, dilation)
    if final_states_out is not None and final_states is not None:
        final_states_out.copy_(final_states)
    return torch.empty_like(inputs.x).copy_(out)


@with_flat_inputs
def backward(
    inputs: Inputs,
    dout: Tensor,
    dfinal_states: Tensor | None,
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor | None,
    dinitial_states: Tensor | None,
    activation: int,
    dilation: int,
) -> None:
    with_dinitial = dinitial_states is not None
    values = _formulas.gradients(inputs, dout, dfinal_states, with_dinitial, activation, dilation)
    for result, value in zip((dx, dweight, dbias, dinitial_states), values):
        if result is not None and value is not None:
            result.copy_(value)


def update(x: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x).copy_(_formulas.update(x, *arguments))


def prefill(x: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x).copy_(_formulas.prefill(x, *arguments))


def varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    states = new_states(x, cu_seqlens.shape[0] - 1, state_len, x.dtype)
    return states.copy_(_formulas.varlen_states(x, cu_seqlens, state_len))
