"""Runs the convolution of whole sequences.

Each path below takes a `Conv` without `final_states_out`, and returns its results.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._backends import BACKENDS, formulas
from .._backends.compose import compose
from .._core.calls import Conv, replace
from .._core.fusion import UNFUSED
from .._core.kinds import check
from .._core.modes import AUTOGRAD, DIRECT, ONNX, OP, TRANSFORM, mode_of
from .._core.results import as_output
from .._core.slow import warn_transformed
from .._ops import ops as registered
from . import autograd, ops, state_buffer
from .dtensor import is_dtensor, on_shards


def run(conv: Conv) -> Any:
    """Returns what `causal_conv1d_fn` does."""
    buffer, mode = conv.final_states_out, mode_of(conv)
    if buffer is None and mode == DIRECT:
        return _as_returned(conv, BACKENDS[conv.x.device].run(conv))
    if buffer is None and mode == AUTOGRAD:
        return _as_returned(conv, autograd.convolve(conv))
    if buffer is not None and mode == DIRECT:
        state_buffer.refuse_second_run(buffer, conv.initial_states)
        return _as_returned(conv, [*BACKENDS[conv.x.device].run(conv), buffer])
    result = run_along(_PATHS[mode], conv)
    if mode == TRANSFORM:
        warn_transformed(conv.x.device)
    return result


def run_along(path: Callable[[Conv], list[Tensor]], conv: Conv) -> Any:
    check(conv)
    buffer, initial_states = conv.final_states_out, conv.initial_states
    if buffer is None:
        return _as_returned(conv, path(conv))
    is_carried = state_buffer.is_carried(buffer, initial_states)
    state_buffer.refuse_second_run(buffer, initial_states)
    # The backward needs the initial states, which the final ones may overwrite.
    if initial_states is not None and path is _as_op and not is_dtensor(conv.x):
        initial_states = registered.snapshot.default(initial_states, is_carried)
    elif initial_states is not None:
        initial_states = initial_states.clone()
    changes = {"initial_states": initial_states, "final_dtype": buffer.dtype}
    *outs, final_states = path(replace(conv, **changes, final_states_out=None))
    return _as_returned(conv, [*outs, state_buffer.fill(buffer, final_states, is_carried)])


def _as_returned(conv: Conv, results: Any) -> Any:
    if conv.final_dtype is None and conv.final_states_out is None:
        return tuple(results) if conv.fuse._has_parts else results[0]
    *outs, final_states = results
    return tuple(outs) if conv.fuse._has_parts else outs[0], final_states


def _as_op(conv: Conv) -> list[Tensor]:
    if is_dtensor(conv.x):
        return compose(conv, lambda plain: on_shards(_on_shard, plain))
    return compose(conv, ops.run, keeps_fusion=ops.may_fuse(conv))


def _on_shard(conv: Conv) -> list[Tensor]:
    if conv.initial_states is not None:  # As in `run_along`, whose snapshot takes no DTensor.
        conv = replace(conv, initial_states=registered.snapshot.default(conv.initial_states))
    return ops.run(conv)


def by_formula(conv: Conv) -> list[Tensor]:
    if conv.fuse is not UNFUSED or conv.outs:
        return compose(conv, by_formula)
    out, states = formulas.conv(conv, conv.final_dtype is not None)
    finals = [] if states is None else [states.mT.to(conv.final_dtype).contiguous().mT]
    return [as_output(out, conv.x), *finals]


def _for_onnx(conv: Conv) -> list[Tensor]:
    """ONNX has no strides to keep, and onnxruntime no convolution in float64."""
    if conv.fuse is not UNFUSED or conv.outs:
        return compose(conv, _for_onnx)
    is_packed = conv.seq_idx is not None or conv.cu_seqlens is not None
    is_double = formulas.precision(*conv.inputs()) == torch.float64
    sums = formulas.tap_sums if is_packed or is_double else formulas.grouped_sums
    out, states = formulas.conv(conv, conv.final_dtype is not None, sums)
    # The states are copied, as a later call may refuse to write to a view.
    finals = [] if states is None else [states.to(conv.final_dtype, copy=True)]
    return [out.to(conv.x.dtype), *finals]


_PATHS = {AUTOGRAD: autograd.convolve, OP: _as_op, TRANSFORM: by_formula, ONNX: _for_onnx}
