"""The paths from a convolution's function to a backend, each fit for some state of PyTorch.

A path takes a `Conv` and the dtype of the final states, or None for none. It returns the output
and new final states, and changes no tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._arguments import Conv
from .._backends import formulas
from .._distributed.dtensor import is_dtensor, on_shards
from .._ops import ops
from .._results import as_output
from .._warnings import warn_transformed
from . import flops, state_buffer
from .autograd import CausalConv1d
from .modes import is_exporting_onnx, is_transformed


def with_autograd(conv: Conv, final_dtype: torch.dtype | None) -> Any:
    return CausalConv1d.apply(*conv.tensors(), conv, final_dtype)


def as_op(conv: Conv, final_dtype: torch.dtype | None) -> Any:
    # Ahead of the op's own checks: its schema would refuse a wrong type less clearly.
    _checks.forward(conv)
    flops.register()
    if is_dtensor(conv.x):
        return on_shards(_on_shard, conv, final_dtype)
    return ops.conv.default(*conv.tensors(), final_dtype, *conv.options())


def _on_shard(conv: Conv, final_dtype: torch.dtype | None) -> Any:
    if conv.initial_states is not None:  # See `run`, whose snapshot takes no DTensor.
        conv = conv.replace(initial_states=ops.snapshot.default(conv.initial_states))
    return ops.conv.default(*conv.tensors(), final_dtype, *conv.options())


def by_formula(conv: Conv, final_dtype: torch.dtype | None) -> Any:
    _checks.forward(conv)
    out, final_states = formulas.conv(conv, final_dtype is not None)
    if final_states is not None:
        final_states = final_states.mT.to(final_dtype).contiguous().mT
    return as_output(out, conv.x), final_states


def _under_transform(conv: Conv, final_dtype: torch.dtype | None) -> Any:
    results = by_formula(conv, final_dtype)
    warn_transformed(conv.x.device)
    return results


def _for_onnx(conv: Conv, final_dtype: torch.dtype | None) -> Any:
    """ONNX has no strides to keep."""
    _checks.forward(conv)
    is_packed = conv.seq_idx is not None or conv.cu_seqlens is not None
    # onnxruntime has no convolution in float64.
    is_double = formulas.precision(*conv.tensors()) == torch.float64
    formula = formulas.conv if is_packed or is_double else formulas.grouped_conv
    out, final_states = formula(conv, final_dtype is not None)
    if final_states is not None:  # A copy, as a later call may refuse to write to a view.
        final_states = final_states.to(final_dtype, copy=True)
    return out.to(conv.x.dtype), final_states


def for_tracer() -> Callable[..., Any]:
    """The path of a call that is not eager."""
    if is_transformed():
        return _under_transform
    return _for_onnx if is_exporting_onnx() else as_op


def run(
    path: Callable[..., Any], conv: Conv, return_final_states: bool, buffer: Tensor | None
) -> Any:
    """Returns what `causal_conv1d_fn` does. `buffer` is its `final_states_out`."""
    if not return_final_states:
        return path(conv, None)[0]
    if buffer is None:
        return path(conv, getattr(conv.x, "dtype", None))
    _checks.forward(conv, buffer)
    return into_buffer(path, conv, buffer, is_op=path is as_op)


def into_buffer(path: Callable[..., Any], conv: Conv, buffer: Tensor, is_op: bool) -> Any:
    """Takes checked arguments, and returns the path's output and the filled `buffer`."""
    is_carried = state_buffer.is_carried(buffer, conv.initial_states)
    state_buffer.refuse_second_run(buffer, conv.initial_states)
    # The backward needs the initial states, which the final ones may overwrite.
    if conv.initial_states is not None and is_op and not is_dtensor(conv.x):
        conv = conv.replace(initial_states=ops.snapshot.default(conv.initial_states, is_carried))
    elif conv.initial_states is not None:
        conv = conv.replace(initial_states=conv.initial_states.clone())
    out, final_states = path(conv, buffer.dtype)
    return out, state_buffer.fill(buffer, final_states, is_carried)
