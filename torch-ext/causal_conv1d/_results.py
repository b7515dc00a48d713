"""Allocates results, so that real and fake tensors get the same strides on every backend."""

from __future__ import annotations

import torch
from torch import Tensor


def new_states(x: Tensor, sequences: int, columns: int, dtype: torch.dtype) -> Tensor:
    """With channel stride 1. Not a view, as autograd would forbid changing one in place."""
    channels = x.shape[1]
    pitch = torch.sym_max(channels, 1)
    strides = (torch.sym_max(columns, 1) * pitch, 1, pitch)
    return x.new_empty_strided((sequences, channels, columns), strides, dtype=dtype)


def new_conv_states(
    x: Tensor,
    weight: Tensor,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    dilation: int,
    dtype: torch.dtype,
) -> Tensor:
    sequences = x.shape[0] if cu_seqlens is None or seq_idx is not None else cu_seqlens.shape[0] - 1
    return new_states(x, sequences, (weight.shape[1] - 1) * dilation, dtype)


def new_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_states: Tensor | None,
    with_dinitial: bool,
    dilation: int,
    dx: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns dx, dweight, dbias and dinitial_states."""
    dtype = x.dtype if initial_states is None else initial_states.dtype
    return (
        torch.empty_like(x) if dx is None else dx,
        torch.empty_like(weight),
        None if bias is None else torch.empty_like(bias),
        new_conv_states(x, weight, seq_idx, cu_seqlens, dilation, dtype) if with_dinitial else None,
    )
