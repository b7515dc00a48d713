"""The paths from a function that was given `fuse` to a backend.

A call that no fused kernel can serve is the composition around the unfused path, where autograd,
a compiler or a transform sees each step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .. import _checks
from .._arguments import OPS, Conv, changed_by
from .._backends import BACKENDS, fused
from .._distributed.dtensor import is_dtensor
from .._fusions import Fusion, after_prologue, check_input, check_type, stand_in
from .._ops import ops
from . import dispatch, flops, no_gradient, state_buffer
from .fused_autograd import FusedCausalConv1d
from .modes import any_requires_grad, is_eager, is_known, mark_changed

# The outputs in an op's schema. A compiler takes no list from an op that changes a pool.
MAX_OUTPUTS = 4
# Tests add "cpu", whose tensors stand in for a GPU's under the emulator.
OP_DEVICE_TYPES = ("cuda",)


def _takes_op(path: Callable[..., Any], call: Any, fuse: Fusion) -> bool:
    """Whether a fused kernel may serve a traced call. If none does, its op runs the composition."""
    if path is not dispatch.as_op:
        return False
    check_input(call, fuse)
    x = call.x
    return (
        x.device.type in OP_DEVICE_TYPES
        and x.dtype in (torch.bfloat16, torch.float16)
        and not is_dtensor(x)
        and is_known(x.stride(1) == 1)
        and len(fuse._sizes(x)) <= MAX_OUTPUTS
    )


def _along(
    path: Callable[..., Any], fuse: Fusion, conv: Conv, final_dtype: torch.dtype | None
) -> tuple[Sequence[Tensor], Any]:
    """The fused form of one of `dispatch`'s paths."""
    if path is dispatch.with_autograd:
        final_states = fused.new_final_states(conv, fuse, final_dtype)
        outs = fused.try_forward(BACKENDS[conv.x.device], conv, fuse, final_states)
        if outs:
            results = FusedCausalConv1d.apply(*conv.tensors(), conv, fuse, (outs, final_states))
            return results[:-1], results[-1]
    elif _takes_op(path, conv, fuse):
        _checks.forward(stand_in(conv, fuse))
        flops.register()
        options = (*conv.options(), *fuse._options())
        results = ops.conv_fused.default(*conv.tensors(), final_dtype, *options)
        return results[: len(fuse._sizes(conv.x))], results[-1]
    inner, skip = after_prologue(conv, fuse)
    y, final_states = path(inner, final_dtype)
    return fuse._epilogue(skip, y), final_states


def convolve(conv: Conv, fuse: Fusion, return_final_states: bool, buffer: Tensor | None) -> Any:
    """Returns what `causal_conv1d_fn` does. `buffer` is its `final_states_out`."""
    check_type(fuse)
    x = conv.x
    final_dtype = getattr(x, "dtype", None) if return_final_states else None
    if is_eager(x) and not (is_grad_enabled() and any_requires_grad(*conv.tensors(), buffer)):
        if buffer is not None:
            state_buffer.refuse_second_run(buffer, conv.initial_states)
        final_states = fused.new_final_states(conv, fuse, final_dtype) if buffer is None else buffer
        outs = fused.forward(BACKENDS[x.device], conv, fuse, final_states)
        if buffer is not None:
            mark_changed((buffer,))
    else:
        path = dispatch.with_autograd if is_eager(x) else dispatch.for_tracer()
        along = functools.partial(_along, path, fuse)
        if buffer is None:
            outs, final_states = along(conv, final_dtype)  # type: ignore[assignment]
        else:
            _checks.forward(stand_in(conv, fuse), buffer)
            outs, final_states = dispatch.into_buffer(along, conv, buffer, path is dispatch.as_op)
    return (fuse._result(outs), final_states) if return_final_states else fuse._result(outs)


def _eagerly_on_pool(op: str, fuse: Fusion, arguments: tuple[Any, ...]) -> list[Tensor]:
    outs = fused.on_pool(BACKENDS[arguments[0].device], op, arguments, fuse)
    mark_changed(changed_by(op, arguments))
    return outs


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, fuse: Fusion, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_eagerly_on_pool(op, fuse, arguments))

    backward = staticmethod(no_gradient.refuse)  # type: ignore[assignment]


def _traced_on_pool(op: str, fuse: Fusion, arguments: tuple[Any, ...]) -> list[Tensor]:
    (call,) = OPS[op](*arguments)
    if not _takes_op(dispatch.for_tracer(), call, fuse):
        inner, skip = after_prologue(call, fuse)
        return fuse._epilogue(skip, no_gradient.run_without_gradient(op, *inner))
    getattr(_checks, op)(stand_in(call, fuse))
    flops.register()
    with torch.no_grad():
        stored, added = (call[:-1], call[-1:]) if op == "draft" else (call, ())
        outs = getattr(ops, f"conv_fused_{op}").default(*stored, *fuse._options(), *added)
    return [no_gradient.refusing(out, call) for out in outs[: len(fuse._sizes(call.x))]]


def on_pool(op: str, arguments: tuple[Any, ...], fuse: Fusion) -> Any:
    """Returns what "update", "prefill" or "draft" does."""
    check_type(fuse)
    if not is_eager(arguments[0]):
        return fuse._result(_traced_on_pool(op, fuse, arguments))
    if is_grad_enabled() and any_requires_grad(*arguments):
        return fuse._result(_NoGradient.apply(op, fuse, *arguments))
    return fuse._result(_eagerly_on_pool(op, fuse, arguments))
