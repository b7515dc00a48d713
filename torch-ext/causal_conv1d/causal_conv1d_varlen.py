"""The states that a ragged batch leaves behind."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _checks, _formulas
from ._backends import BACKENDS
from ._modes import is_plain, is_transformed
from ._ops import ops


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """Returns each sequence's last `state_len` rows, zero-filled on the left.

    Args:
        x: (T, D).
        cu_seqlens: (N + 1,) offsets that cut `x` into N sequences.

    Returns:
        (N, D, state_len), with channel stride 1.
    """
    if is_transformed() or (torch.is_grad_enabled() and getattr(x, "requires_grad", False)):
        return causal_conv1d_varlen_states_ref(x, cu_seqlens, state_len)
    if is_plain(x):
        return BACKENDS[x.device].varlen_states(x, cu_seqlens, state_len)
    _checks.varlen_states(x, cu_seqlens, state_len)
    return ops.conv_varlen_states.default(x, cu_seqlens, state_len)


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """`causal_conv1d_varlen_states` in plain PyTorch."""
    _checks.varlen_states(x, cu_seqlens, state_len)
    return _formulas.varlen_states(x, cu_seqlens, state_len)
