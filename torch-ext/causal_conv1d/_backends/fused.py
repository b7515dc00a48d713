"""A fused call on a backend, with no autograd."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import _checks
from .._arguments import OPS, Conv
from .._fusions import Fusion, after_prologue, stand_in
from .._results import new_conv_states
from .interface import Backend


def new_final_states(conv: Conv, fuse: Fusion, dtype: Any) -> Tensor | None:
    if dtype is None:
        return None
    unfused = stand_in(conv, fuse)
    _checks.forward(unfused)
    return new_conv_states(unfused, dtype)


def forward(
    backend: Backend, conv: Conv, fuse: Fusion, final_states_out: Tensor | None
) -> list[Tensor]:
    inner = after_prologue(conv, fuse)
    y = backend.forward(*inner.tensors(), final_states_out, *inner.options())
    return fuse._epilogue(conv.x, y)


def on_pool(backend: Backend, op: str, arguments: tuple[Any, ...], fuse: Fusion) -> list[Tensor]:
    """Runs "update" or "prefill"."""
    (call,) = OPS[op](*arguments)
    return fuse._epilogue(call.x, getattr(backend, op)(*after_prologue(call, fuse)))
