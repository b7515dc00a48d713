"""Stateless layers that `kernels` puts in place of transformers' functions of the same names.

`kernels` refuses a layer whose parameters differ in number or kind from those of the function.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from . import _checks, _functions, _torch

__all__ = ["causal_conv1d_fn", "causal_conv1d_fn_undilated", "causal_conv1d_update"]


def _extended_ids(seq_idx: Tensor, missing: int) -> Tensor:
    if _torch.modes.is_known(missing < 0) or _torch.modes.is_known(seq_idx.shape[-1] == 0):
        return seq_idx  # The function refuses it.
    return torch.cat([seq_idx[..., 0, None].expand(*seq_idx.shape[:-1], missing), seq_idx], -1)


def _extended_offsets(keywords: dict[str, Any], x: Tensor) -> Tensor | None:
    name = "cu_seq_lens_q" if keywords.get("cu_seqlens") is None else "cu_seqlens"
    offsets = keywords.get(name)
    if offsets is None:
        return None
    _checks.check_tensor("x", x, ("batch", "channels", "length"), x)
    _checks.check_offsets(offsets, x, name)
    return nn.functional.pad(offsets[1:] + (x.shape[2] - offsets[-1]), (1, 0))


def _refuse_states(keywords: dict[str, Any]) -> None:
    if keywords.get("initial_states") is not None or keywords.get("return_final_states"):
        raise TypeError(
            "the layer takes neither initial_states nor return_final_states: "
            "call the function causal_conv1d_fn"
        )


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    dilation: int,
    keywords: dict[str, Any],
) -> Tensor:
    """With a cache, transformers puts earlier inputs before `x`, and its boundaries leave them
    out. They join the first sequence.
    """
    if "initial_states" in keywords or "return_final_states" in keywords:
        _refuse_states(keywords)
    seq_idx, cu_seqlens = keywords.get("seq_idx"), None
    if isinstance(seq_idx, Tensor) and seq_idx.dim() == 2:
        missing = x.shape[-1] - seq_idx.shape[-1]
        if not _torch.modes.is_known(missing == 0):
            seq_idx = _extended_ids(seq_idx, missing)
    elif "cu_seqlens" in keywords or "cu_seq_lens_q" in keywords:
        cu_seqlens = _extended_offsets(keywords, x)
    return _functions.causal_conv1d_fn(
        x, weight, bias, seq_idx, activation=activation, cu_seqlens=cu_seqlens, dilation=dilation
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
        return _convolve(hidden_states, weight, bias, activation, dilation, kwargs)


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
        return _convolve(hidden_states, weight, bias, activation, kwargs.get("dilation", 1), kwargs)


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
        return _functions.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)
