"""A convolution's inputs, and its results with the same strides on every backend, real or fake."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    """The arguments that a forward and its backward both begin with."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None
    initial_states: Tensor | None


class Gradients(NamedTuple):
    dx: Tensor
    dweight: Tensor
    dbias: Tensor | None
    dinitial_states: Tensor | None


def new_states(x: Tensor, sequences: int, columns: int, dtype: torch.dtype) -> Tensor:
    """With channel stride 1. Not a view, as autograd would forbid changing one in place."""
    channels = x.shape[1]
    pitch = max(channels, 1)
    strides = (max(columns, 1) * pitch, 1, pitch)
    return x.new_empty_strided((sequences, channels, columns), strides, dtype=dtype)


def new_conv_states(inputs: Inputs, dilation: int, dtype: torch.dtype) -> Tensor:
    x, weight, _, seq_idx, cu_seqlens, _ = inputs
    sequences = x.shape[0] if cu_seqlens is None or seq_idx is not None else cu_seqlens.shape[0] - 1
    return new_states(x, sequences, (weight.shape[1] - 1) * dilation, dtype)


def new_gradients(
    inputs: Inputs, with_dinitial: bool, dilation: int, dx: Tensor | None = None
) -> Gradients:
    x, weight, bias, _, _, initial_states = inputs
    states_dtype = x.dtype if initial_states is None else initial_states.dtype
    return Gradients(
        torch.empty_like(x) if dx is None else dx,
        torch.empty_like(weight),
        None if bias is None else torch.empty_like(bias),
        new_conv_states(inputs, dilation, states_dtype) if with_dinitial else None,
    )
