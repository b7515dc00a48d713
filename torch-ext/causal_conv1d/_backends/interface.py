"""What every backend offers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _checks
from .._arguments import OPS, Conv
from .._results import Gradients, new_conv_states, new_gradients


class Unavailable(Exception):
    """A backend cannot serve a device. The message gives the reason, and the cure if any."""


def decline(*_: object) -> list[Tensor]:
    return []


@dataclasses.dataclass(frozen=True)
class Backend:
    """Six ops, and five that it may decline, with the schemas in torch_binding.cpp.

    They take flat arguments, as building a named tuple would add a tenth to an eager call. Each
    checks them before it writes. Autograd and version counters are left to callers. An op that
    declines a call writes nothing, and its result is empty or false.
    """

    name: str
    forward: Callable[..., Tensor]
    backward: Callable[..., None]
    update: Callable[..., Tensor]
    prefill: Callable[..., Tensor]
    draft: Callable[..., Tensor]
    varlen_states: Callable[..., Tensor]
    fused_forward: Callable[..., list[Tensor]] = decline
    fused_backward: Callable[..., object] = decline
    try_update: Callable[..., list[Tensor]] = decline
    try_prefill: Callable[..., list[Tensor]] = decline
    try_draft: Callable[..., list[Tensor]] = decline

    def conv(self, conv: Conv, final_dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
        """Returns the output and new final states."""
        final_states = None
        if final_dtype is not None:
            try:
                final_states = new_conv_states(conv, final_dtype)
            finally:
                if final_states is None:  # The arguments are unchecked, and likely the cause.
                    _checks.forward(conv)
        return self.forward(*conv.tensors(), final_states, *conv.options()), final_states

    def conv_backward(
        self,
        conv: Conv,
        dout: Tensor,
        dfinal_states: Tensor | None,
        with_dinitial: bool,
        dx: Tensor | None = None,
    ) -> Gradients:
        results = new_gradients(conv, with_dinitial, dx)
        self.backward(*conv.tensors(), dout, dfinal_states, *results, *conv.options())
        return results


def python_backend(name: str, module: object) -> Backend:
    """`module` has a function for each op, which gets checked arguments, grouped as in `OPS`."""

    def checked(op: str) -> Callable[..., Any]:
        group, check, run = OPS[op], getattr(_checks, op), getattr(module, op)

        def call(*arguments: Any) -> Any:
            grouped = group(*arguments)
            check(*grouped)
            return run(*grouped)

        return call

    return Backend(name, **{op: checked(op) for op in OPS})
