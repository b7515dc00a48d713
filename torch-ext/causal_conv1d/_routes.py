"""The ways that a convolution can run, each fit for some state of PyTorch.

A route takes the inputs, the dtype of the final states (None for none), the activation and the
dilation. It returns the output and new final states, and changes no tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dtensor, _formulas, _state_buffer
from ._autograd import CausalConv1d
from ._backends import BACKENDS
from ._library import run_conv
from ._ops import add_op_namespace_prefix, ops
from ._tensors import Inputs, as_output
from ._warnings import warn_transformed


def _with_states(inputs: Inputs, initial_states: Tensor) -> Inputs:
    x, weight, bias, seq_idx, cu_seqlens, _ = inputs
    return Inputs(x, weight, bias, seq_idx, cu_seqlens, initial_states)


def on_backend(inputs: Inputs, *options: Any) -> Any:
    return run_conv(BACKENDS[inputs.x.device], inputs, *options)


def with_autograd(inputs: Inputs, *options: Any) -> Any:
    return CausalConv1d.apply(*inputs, *options)


def as_op(inputs: Inputs, *options: Any) -> Any:
    # Ahead of the op's own checks: its schema would refuse a wrong type less clearly.
    _checks.forward(*inputs, None, *options[1:])
    if _dtensor.is_dtensor(inputs.x):
        return _dtensor.on_shards(_on_shard, inputs, *options)
    return ops.conv.default(*inputs, *options)


def _on_shard(inputs: Inputs, *options: Any) -> Any:
    if inputs.initial_states is not None:  # See `run`, whose snapshot takes no DTensor.
        inputs = _with_states(inputs, _snapshot(inputs.initial_states))
    return ops.conv.default(*inputs, *options)


def by_formula(
    inputs: Inputs, final_dtype: torch.dtype | None, activation: int, dilation: int
) -> tuple[Tensor, Tensor | None]:
    _checks.forward(*inputs, None, activation, dilation)
    out, final_states = _formulas.conv(inputs, final_dtype is not None, activation, dilation)
    if final_states is not None:
        final_states = final_states.mT.to(final_dtype).contiguous().mT
    return as_output(out, inputs.x), final_states


def under_transform(inputs: Inputs, *options: Any) -> Any:
    results = by_formula(inputs, *options)
    warn_transformed(inputs.x.device)
    return results


def run(
    route: Callable[..., Any],
    inputs: Inputs,
    return_final_states: bool,
    final_states_out: Tensor | None,
    activation: int,
    dilation: int,
) -> Any:
    """Returns what `causal_conv1d_fn` does."""
    if not return_final_states:
        return route(inputs, None, activation, dilation)[0]
    if final_states_out is None:
        return route(inputs, getattr(inputs.x, "dtype", None), activation, dilation)
    _checks.forward(*inputs, final_states_out, activation, dilation)
    is_carried = _state_buffer.is_carried(final_states_out, inputs.initial_states)
    if is_carried:
        _state_buffer.refuse_recomputation(final_states_out)
    if inputs.initial_states is not None:
        # The backward needs the initial states, which the final ones may overwrite.
        copy = _snapshot if route is as_op and not _dtensor.is_dtensor(inputs.x) else torch.clone
        inputs = _with_states(inputs, copy(inputs.initial_states))
    out, final_states = route(inputs, final_states_out.dtype, activation, dilation)
    final_states = _state_buffer.fill(final_states_out, final_states, is_carried)
    if is_carried:
        _state_buffer.note_overwritten(final_states_out)
    return out, final_states


@torch.library.custom_op(add_op_namespace_prefix("snapshot"), mutates_args=())
def _snapshot(states: Tensor) -> Tensor:
    """A compiler would drop a plain clone, and read the changed tensor in the backward."""
    return states.clone()


_snapshot.register_fake(lambda states: torch.empty_like(states))
_snapshot.register_autograd(lambda ctx, gradient: gradient)
