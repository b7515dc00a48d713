"""A fused call on a backend, with no autograd: its fused kernel, or else the composition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._arguments import NO_PAD_SLOT, OPS, TRIED_OPS, Conv
from .._fusions import Fusion, after_prologue, stand_in
from .._results import Gradients, as_fused_output, as_output, new_conv_states, new_gradients
from .._torch.modes import is_known
from .interface import Backend


def new_final_states(conv: Conv, fuse: Fusion, dtype: torch.dtype | None) -> Tensor | None:
    if dtype is None:
        return None
    unfused = stand_in(conv, fuse)
    _checks.forward(unfused)
    return new_conv_states(unfused, dtype)


def _outputs(fuse: Fusion, skip: Tensor, y: Tensor) -> list[Tensor]:
    """Detached, as autograd would forbid changing a view in place."""
    return [out.detach() for out in fuse._epilogue(skip, y)]


def try_forward(
    backend: Backend, conv: Conv, fuse: Fusion, final_states_out: Tensor | None
) -> list[Tensor]:
    """Empty if the backend declines."""
    options = (*conv.options(), *fuse._options())
    return backend.fused_forward(*conv.tensors(), final_states_out, *options)


def forward(
    backend: Backend, conv: Conv, fuse: Fusion, final_states_out: Tensor | None
) -> list[Tensor]:
    outs = try_forward(backend, conv, fuse, final_states_out)
    if outs:
        return outs
    inner, skip = after_prologue(conv, fuse)
    y = backend.forward(*inner.tensors(), final_states_out, *inner.options())
    return _outputs(fuse, skip, y)


def on_pool(backend: Backend, op: str, arguments: Sequence[Any], fuse: Fusion) -> list[Tensor]:
    """Runs "update", "prefill" or "draft"."""
    outs = getattr(backend, TRIED_OPS[op])(*arguments, NO_PAD_SLOT, (), *fuse._options())
    if outs:
        return outs
    (call,) = OPS[op](*arguments)
    inner, skip = after_prologue(call, fuse)
    return _outputs(fuse, skip, getattr(backend, op)(*inner))


def composed_gradients(
    conv: Conv,
    fuse: Fusion,
    douts: Sequence[Tensor],
    convolve: Callable[[Conv], Tensor],
    differentiate: Callable[[Conv, Tensor], Gradients],
) -> Gradients:
    """The two functions are the unfused forward and backward."""
    x, (inner, _) = conv.x, after_prologue(conv, fuse)
    results = differentiate(inner, fuse._dy(x, lambda: convolve(inner), douts))
    return results._replace(dx=fuse._dx(x, lambda: convolve(inner), douts, results.dx))


def backward(
    backend: Backend,
    conv: Conv,
    fuse: Fusion,
    douts: Sequence[Tensor],
    dfinal_states: Tensor | None,
    with_dinitial: bool,
) -> Gradients:
    x = conv.x
    douts = [dout if is_known(dout.stride(1) == 1) else as_fused_output(dout, x) for dout in douts]
    results = new_gradients(stand_in(conv, fuse), with_dinitial, torch.empty_like(x))
    options = (*conv.options(), *fuse._options())
    if backend.fused_backward(*conv.tensors(), douts, dfinal_states, *results, *options):
        return results
    del results  # Frees its `dx`.
    results = composed_gradients(
        conv,
        fuse,
        douts,
        convolve=lambda inner: backend.conv(inner, None)[0],
        differentiate=lambda inner, dy: backend.conv_backward(
            inner, dy, dfinal_states, with_dinitial
        ),
    )
    return results._replace(dx=as_output(results.dx, x).detach())
