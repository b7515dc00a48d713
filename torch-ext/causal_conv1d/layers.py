"""Stateless layers that `kernels` puts in place of transformers' functions of the same names.

`kernels` refuses a layer whose parameters differ in number or kind from those of the function.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from . import _transformers

__all__ = ["causal_conv1d_fn", "causal_conv1d_forward", "causal_conv1d_update"]


class causal_conv1d_forward(nn.Module):
    """The whole convolution of a block, with its cache."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        conv1d: nn.Conv1d,
        hidden_states: Tensor,
        cache: Any,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        **kwargs: Any,
    ) -> Tensor:
        return _transformers.convolution.causal_conv1d_forward(
            conv1d, hidden_states, cache, layer_idx, activation, state_idx, **kwargs
        )


class causal_conv1d_fn(nn.Module):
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
        return _transformers.convolution.causal_conv1d_fn(
            hidden_states, weight, bias, activation, dilation, **kwargs
        )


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
        return _transformers.convolution.causal_conv1d_update(
            hidden_states, conv_state, weight, bias, activation
        )
