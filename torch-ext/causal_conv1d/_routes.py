"""The ways that a convolution can run, each fit for some state of PyTorch.

A route takes the inputs, the dtype of the final states (None for none), the activation and the
dilation. It returns the output and new final states, and changes no tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _checks, _dtensor, _formulas
from ._autograd import CausalConv1d
from ._backends import BACKENDS
from ._library import run_conv
from ._modes import is_plain
from ._ops import add_op_namespace_prefix, ops
from ._tensors import Inputs
from ._warnings import warn_transformed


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
        inputs = Inputs(*inputs[:5], _snapshot(inputs.initial_states))
    return ops.conv.default(*inputs, *options)


def by_formula(
    inputs: Inputs, final_dtype: torch.dtype | None, activation: int, dilation: int
) -> tuple[Tensor, Tensor | None]:
    _checks.forward(*inputs, None, activation, dilation)
    out, final_states = _formulas.conv(inputs, final_dtype is not None, activation, dilation)
    if final_states is not None:
        final_states = final_states.mT.to(final_dtype).contiguous().mT
    return out.to(inputs.x.dtype), final_states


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
    if inputs.initial_states is not None:
        # The backward needs the initial states, which the final ones may overwrite.
        copy = _snapshot if route is as_op and not _dtensor.is_dtensor(inputs.x) else torch.clone
        inputs = Inputs(*inputs[:5], copy(inputs.initial_states))
    out, final_states = route(inputs, final_states_out.dtype, activation, dilation)
    return out, _fill(final_states_out, final_states)


@torch.library.custom_op(add_op_namespace_prefix("snapshot"), mutates_args=())
def _snapshot(states: Tensor) -> Tensor:
    """A compiler would drop a plain clone, and read the changed tensor in the backward."""
    return states.clone()


_snapshot.register_fake(lambda states: torch.empty_like(states))
_snapshot.register_autograd(lambda ctx, gradient: gradient)


def _fill(final_states_out: Tensor, final_states: Tensor) -> Tensor:
    """Returns `final_states_out`, unless it cannot carry the gradient of `final_states`."""
    if final_states_out.requires_grad and torch.is_grad_enabled():
        base = final_states_out._base
        if final_states_out.is_leaf or (base is not None and base.is_leaf):
            with torch.no_grad():  # Autograd lets nothing write to a leaf.
                final_states_out.copy_(final_states)
            return final_states
        if base is None and is_plain(final_states_out):
            # A buffer that is used again must not lead into the freed graph of an earlier step.
            final_states_out.detach_()
    return final_states_out.copy_(final_states)
