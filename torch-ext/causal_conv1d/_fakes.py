"""The five ops of a backend for tensors that hold no values: checks and allocation only."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _checks
from ._tensors import new_states


def forward(x: Tensor, *arguments: Any) -> Tensor:
    _checks.forward(x, *arguments)
    return torch.empty_like(x)


backward = _checks.backward


def update(x: Tensor, *arguments: Any) -> Tensor:
    _checks.update(x, *arguments)
    return torch.empty_like(x)


def prefill(x: Tensor, *arguments: Any) -> Tensor:
    _checks.prefill(x, *arguments)
    return torch.empty_like(x)


def varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    _checks.varlen_states(x, cu_seqlens, state_len)
    return new_states(x, cu_seqlens.shape[0] - 1, state_len, x.dtype)
