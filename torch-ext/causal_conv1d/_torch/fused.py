"""The paths from a function that was given `fuse` to a backend."""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled

from .._arguments import OPS, Conv
from .._backends import BACKENDS, fused
from .._fusions import Fusion, after_prologue, check_type
from . import dispatch
from .modes import any_requires_grad, is_eager, mark_changed
from .no_gradient import run_without_gradient


def convolve(conv: Conv, fuse: Fusion, return_final_states: bool, buffer: Tensor | None) -> Any:
    """Returns what `causal_conv1d_fn` does. `buffer` is its `final_states_out`."""
    check_type(fuse)
    x = conv.x
    if not is_eager(x):
        path = dispatch.for_tracer()
    elif is_grad_enabled() and any_requires_grad(*conv.tensors(), buffer):
        path = dispatch.with_autograd
    else:
        if return_final_states and buffer is None:
            buffer = fused.new_final_states(conv, fuse, x.dtype)
        out = fuse._result(fused.forward(BACKENDS[x.device], conv, fuse, buffer))
        if buffer is None:
            return out
        mark_changed((buffer,))
        return out, buffer
    results = dispatch.run(path, after_prologue(conv, fuse), return_final_states, buffer)
    out = fuse._result(fuse._epilogue(x, results[0] if return_final_states else results))
    return (out, results[1]) if return_final_states else out


def on_pool(op: str, arguments: tuple[Any, ...], fuse: Fusion) -> Any:
    """Returns what "update" or "prefill" does."""
    check_type(fuse)
    x, conv_state = arguments[:2]
    if is_eager(x) and not (is_grad_enabled() and any_requires_grad(*arguments)):
        outs = fused.on_pool(BACKENDS[x.device], op, arguments, fuse)
        mark_changed((conv_state,))
    else:
        (call,) = OPS[op](*arguments)
        outs = fuse._epilogue(x, run_without_gradient(op, *after_prologue(call, fuse)))
    return fuse._result(outs)
