"""The low-level calls of the Dao-AILab package, for callers with their own autograd function."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _arguments, _checks, _functions, _torch


def causal_conv1d_fwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    silu_activation: bool,
) -> Tensor:
    """Returns the output, and fills `final_states_out` if it is given."""
    activation = "silu" if silu_activation else None
    if final_states_out is None:
        return _functions.causal_conv1d_fn(
            x, weight, bias, seq_idx, initial_states, False, None, activation
        )
    return _functions.causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, True, final_states_out, activation
    )[0]


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dout: Tensor,
    seq_idx: Tensor | None,
    initial_states: Tensor | None,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns `(dx, dweight, dbias, dinitial_states)`. A given `dx` is written in place."""
    activation = _arguments.SILU if silu_activation else _arguments.IDENTITY
    conv = _arguments.Conv(x, weight, bias, seq_idx, None, initial_states, activation, 1)
    # Ahead of the backend's checks, since the results are allocated from these arguments.
    _checks.backward(conv, dout, dfinal_states, dx)
    results = _torch.autograd.gradients(conv, dout, dfinal_states, bool(return_dinitial_states), dx)
    if dx is not None and _torch.modes.is_eager(dx):
        _torch.modes.mark_changed((dx,))
    return results


def causal_conv1d_update_function(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu_activation: bool,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
) -> Tensor:
    """Returns the output, and changes `conv_state` in place."""
    activation = "silu" if silu_activation else None
    return _functions.causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )
