"""Runs the ops that change a pool, so that a backward through their output raises."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from . import _checks, _formulas
from ._backends import BACKENDS
from ._modes import is_plain, is_transformed, mark_changed
from ._ops import add_op_namespace_prefix, ops
from ._tensors import as_output
from ._warnings import warn_transformed


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        "causal_conv1d_update and causal_conv1d_prefill have no gradient. To train in chunks, "
        "call causal_conv1d_fn with initial_states and return_final_states=True."
    )


class NoGradient(torch.autograd.Function):
    """For plain eager calls."""

    @staticmethod
    def forward(ctx: Any, op: str, x: Tensor, conv_state: Tensor, *arguments: Any) -> Tensor:
        out = getattr(BACKENDS[x.device], op)(x, conv_state, *arguments)
        mark_changed((conv_state,))
        return out

    backward = staticmethod(_refuse)  # type: ignore[assignment]


# A compiler traces the backward along with the forward, so the error must wait inside an op.
@torch.library.custom_op(add_op_namespace_prefix("refuse_gradient"), mutates_args=())
def _refuse_gradient(dout: Tensor) -> Tensor:
    _refuse()


@torch.library.custom_op(add_op_namespace_prefix("without_gradient"), mutates_args=())
def _without_gradient(out: Tensor, source: Tensor) -> Tensor:
    """A copy of `out` whose gradient to `source` raises."""
    return out.clone()


def _save_shape(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.shape = inputs[1].shape


_refuse_gradient.register_fake(lambda dout: dout.new_empty(()))
_without_gradient.register_fake(lambda out, source: torch.empty_like(out))
_without_gradient.register_autograd(
    lambda ctx, dout: (None, _refuse_gradient(dout).expand(ctx.shape)), setup_context=_save_shape
)


def run_without_gradient(op: str, *arguments: Any) -> Tensor:
    """Runs "update" or "prefill" where autograd or anything else watches the call."""
    x = arguments[0]
    if is_plain(x):
        return NoGradient.apply(op, *arguments)
    getattr(_checks, op)(*arguments)
    if is_transformed():
        warn_transformed(x.device)
        out = as_output(getattr(_formulas, op)(*arguments), x)
        if out.requires_grad:
            out.register_hook(_refuse)
        return out
    with torch.no_grad():
        out = (ops.conv_update if op == "update" else ops.conv_prefill).default(*arguments)
    for source in arguments[:4]:
        if source is not None and source.requires_grad and torch.is_grad_enabled():
            out = _without_gradient(out, source)
    return out
