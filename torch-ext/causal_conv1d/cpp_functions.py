"""The low-level calls of the Dao-AILab package, for callers with their own autograd function."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _checks
from ._autograd import gradients
from ._modes import is_plain, mark_changed
from ._tensors import Inputs
from .causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update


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
    with_final = final_states_out is not None
    results = causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, with_final, final_states_out, activation
    )
    return results[0] if with_final else results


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
    activation = _checks.SILU if silu_activation else _checks.IDENTITY
    inputs = Inputs(x, weight, bias, seq_idx, None, initial_states)
    # Ahead of the backend's checks, since the results are allocated from these arguments.
    _checks.backward(*inputs, dout, dfinal_states, dx, None, None, None, activation, 1)
    with_dinitial = bool(return_dinitial_states)
    results = gradients(inputs, dout, dfinal_states, with_dinitial, activation, 1, dx)
    if dx is not None and is_plain(dx):
        mark_changed((dx,))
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
    return causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )
