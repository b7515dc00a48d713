"""Stateless layers that `kernels` puts in place of transformers' functions of the same names.

`kernels` refuses a layer whose parameters differ in number or kind from those of the function.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from . import causal_conv1d_interface as _interface

__all__ = ["causal_conv1d_fn", "causal_conv1d_fn_undilated", "causal_conv1d_update"]


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    dilation: int,
    seq_idx: Tensor | None,
) -> Tensor:
    if seq_idx is not None and 0 < seq_idx.shape[-1] < x.shape[-1]:
        # With a cache, transformers puts earlier inputs before `x` but no ids before `seq_idx`.
        earlier = seq_idx[:, :1].expand(-1, x.shape[-1] - seq_idx.shape[-1])
        seq_idx = torch.cat([earlier, seq_idx], 1)
    return _interface.causal_conv1d_fn(
        x, weight, bias, seq_idx, activation=activation, dilation=dilation
    )


class causal_conv1d_fn(nn.Module):
    """For a transformers whose function takes `dilation`, such as 5.27."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Tensor:
        return _convolve(hidden_states, weight, bias, activation, dilation, kwargs.get("seq_idx"))


class causal_conv1d_fn_undilated(nn.Module):
    """For a transformers whose function takes no `dilation`, such as 5.17."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        **kwargs: Any,
    ) -> Tensor:
        return _convolve(hidden_states, weight, bias, activation, 1, kwargs.get("seq_idx"))


class causal_conv1d_update(nn.Module):
    # It has no gradient, but transformers maps it in training mode too.
    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        return _interface.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)
