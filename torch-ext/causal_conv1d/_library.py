"""The ops that stand for a call wherever PyTorch watches it: compile, export, modes, subclasses.

They are defined here, not in C++, so that they exist and do the same on every backend. Only a pool
is changed in place: selective checkpointing and autograd need ops that return their results.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _checks, _fakes
from ._backends import BACKENDS
from ._modes import mark_changed
from ._ops import add_op_namespace_prefix
from ._tensors import Gradients, Inputs, new_conv_states, new_gradients, with_flat_inputs

# A result's strides follow those of `x`, so a compiler must pass the ones that the fake saw.
TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

_CONV_INPUTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? cu_seqlens, "
    "Tensor? initial_states"
)
_POOL_INPUTS = "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias"
_OPTIONS = "int activation, int dilation"

# A result that was not asked for is an empty tensor. `final_dtype` asks for final states.
torch.library.define(
    add_op_namespace_prefix("conv"),
    f"({_CONV_INPUTS}, ScalarType? final_dtype, {_OPTIONS}) -> (Tensor, Tensor)",
    tags=TAGS,
)
torch.library.define(
    add_op_namespace_prefix("conv_backward"),
    f"({_CONV_INPUTS}, Tensor dout, Tensor? dfinal_states, bool with_dinitial, {_OPTIONS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    tags=TAGS,
)
torch.library.define(
    add_op_namespace_prefix("conv_update"),
    f"({_POOL_INPUTS}, Tensor? cache_seqlens, Tensor? conv_state_indices, {_OPTIONS}) -> Tensor",
    tags=TAGS,
)
torch.library.define(
    add_op_namespace_prefix("conv_prefill"),
    f"({_POOL_INPUTS}, Tensor cu_seqlens, Tensor? conv_state_indices, Tensor? has_initial_state, "
    f"{_OPTIONS}) -> Tensor",
    tags=TAGS,
)
torch.library.define(
    add_op_namespace_prefix("conv_varlen_states"),
    "(Tensor x, Tensor cu_seqlens, SymInt state_len) -> Tensor",
    tags=TAGS,
)


def run_conv(
    backend: Any, inputs: Inputs, final_dtype: torch.dtype | None, activation: int, dilation: int
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and new final states."""
    final_states = None
    if final_dtype is not None:
        try:
            final_states = new_conv_states(inputs, dilation, final_dtype)
        finally:
            if final_states is None:  # The arguments are unchecked so far, and likely the cause.
                _checks.forward(*inputs, None, activation, dilation)
    return backend.forward(*inputs, final_states, activation, dilation), final_states


def run_backward(
    backend: Any,
    inputs: Inputs,
    dout: Tensor,
    dfinal_states: Tensor | None,
    with_dinitial: bool,
    activation: int,
    dilation: int,
    dx: Tensor | None = None,
) -> Gradients:
    results = new_gradients(inputs, with_dinitial, dilation, dx)
    backend.backward(*inputs, dout, dfinal_states, *results, activation, dilation)
    return results


def _as_tensors(results: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return tuple(results[0].new_empty(0) if result is None else result for result in results)


@torch.library.impl(add_op_namespace_prefix("conv"), "default")
@with_flat_inputs
def _conv(inputs: Inputs, *options: Any) -> tuple[Tensor, ...]:
    return _as_tensors(run_conv(BACKENDS[inputs.x.device], inputs, *options))


@torch.library.register_fake(add_op_namespace_prefix("conv"))
@with_flat_inputs
def _conv_fake(inputs: Inputs, *options: Any) -> tuple[Tensor, ...]:
    return _as_tensors(run_conv(_fakes, inputs, *options))


@torch.library.impl(add_op_namespace_prefix("conv_backward"), "default")
@with_flat_inputs
def _conv_backward(inputs: Inputs, *options: Any) -> tuple[Tensor, ...]:
    return _as_tensors(run_backward(BACKENDS[inputs.x.device], inputs, *options))


@torch.library.register_fake(add_op_namespace_prefix("conv_backward"))
@with_flat_inputs
def _conv_backward_fake(inputs: Inputs, *options: Any) -> tuple[Tensor, ...]:
    return _as_tensors(run_backward(_fakes, inputs, *options))


@torch.library.impl(add_op_namespace_prefix("conv_update"), "default")
def _conv_update(x: Tensor, conv_state: Tensor, *arguments: Any) -> Tensor:
    out = BACKENDS[x.device].update(x, conv_state, *arguments)
    mark_changed((conv_state,))
    return out


@torch.library.impl(add_op_namespace_prefix("conv_prefill"), "default")
def _conv_prefill(x: Tensor, conv_state: Tensor, *arguments: Any) -> Tensor:
    out = BACKENDS[x.device].prefill(x, conv_state, *arguments)
    mark_changed((conv_state,))
    return out


@torch.library.impl(add_op_namespace_prefix("conv_varlen_states"), "default")
def _conv_varlen_states(x: Tensor, *arguments: Any) -> Tensor:
    return BACKENDS[x.device].varlen_states(x, *arguments)


torch.library.register_fake(add_op_namespace_prefix("conv_update"), _fakes.update)
torch.library.register_fake(add_op_namespace_prefix("conv_prefill"), _fakes.prefill)
torch.library.register_fake(add_op_namespace_prefix("conv_varlen_states"), _fakes.varlen_states)
