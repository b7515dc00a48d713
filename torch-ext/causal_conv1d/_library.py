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
from ._results import new_conv_states, new_gradients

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


def _run_conv(
    backend: Any,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_states: Tensor | None,
    final_dtype: torch.dtype | None,
    activation: int,
    dilation: int,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and new final states."""
    inputs = (x, weight, bias, seq_idx, cu_seqlens, initial_states)
    final_states = None
    if final_dtype is not None:
        try:
            final_states = new_conv_states(x, weight, seq_idx, cu_seqlens, dilation, final_dtype)
        finally:
            if final_states is None:  # The arguments are unchecked so far, and likely the cause.
                _checks.forward(*inputs, None, activation, dilation)
    return backend.forward(*inputs, final_states, activation, dilation), final_states


def conv_on_backend(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    return _run_conv(BACKENDS[x.device], x, *arguments)


def run_backward(
    backend: Any, *arguments: Any, dx: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Takes the arguments of `conv_backward`."""
    *inputs, dout, dfinal_states, with_dinitial, activation, dilation = arguments
    results = new_gradients(*(*inputs, with_dinitial, dilation, dx))
    backend.backward(*inputs, dout, dfinal_states, *results, activation, dilation)
    return results


def _as_tensors(results: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return tuple(results[0].new_empty(0) if result is None else result for result in results)


@torch.library.impl(add_op_namespace_prefix("conv"), "default")
def _conv(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _as_tensors(conv_on_backend(x, *arguments))


@torch.library.register_fake(add_op_namespace_prefix("conv"))
def _conv_fake(*arguments: Any) -> tuple[Tensor, ...]:
    return _as_tensors(_run_conv(_fakes, *arguments))


@torch.library.impl(add_op_namespace_prefix("conv_backward"), "default")
def _conv_backward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return _as_tensors(run_backward(BACKENDS[x.device], x, *arguments))


@torch.library.register_fake(add_op_namespace_prefix("conv_backward"))
def _conv_backward_fake(*arguments: Any) -> tuple[Tensor, ...]:
    return _as_tensors(run_backward(_fakes, *arguments))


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
