"""The PyTorch backend: the formulas, rounded once into the results of the five ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _formulas
from ._results import new_states


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    activation: int,
    dilation: int,
) -> Tensor:
    inputs = (x, weight, bias, seq_idx, cu_seqlens, initial_states)
    out, final_states = _formulas.conv(*inputs, final_states_out is not None, activation, dilation)
    if final_states_out is not None and final_states is not None:
        final_states_out.copy_(final_states)
    return torch.empty_like(x).copy_(out)


def backward(*arguments: Any) -> None:
    *inputs, dx, dweight, dbias, dinitial_states, activation, dilation = arguments
    values = _formulas.gradients(*(*inputs, dinitial_states is not None, activation, dilation))
    for result, value in zip((dx, dweight, dbias, dinitial_states), values):
        if result is not None:
            result.copy_(value)


def update(x: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x).copy_(_formulas.update(x, *arguments))


def prefill(x: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(x).copy_(_formulas.prefill(x, *arguments))


def varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    states = new_states(x, cu_seqlens.shape[0] - 1, state_len, x.dtype)
    return states.copy_(_formulas.varlen_states(x, cu_seqlens, state_len))
