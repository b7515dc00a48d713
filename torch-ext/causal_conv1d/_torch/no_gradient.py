"""Runs the ops that change a pool, so that a backward through their output raises."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _checks
from .._arguments import OPS, PoolCall, changed_by
from .._backends import BACKENDS, pool_formulas
from .._ops import ops
from .._results import as_output
from .._warnings import warn_transformed
from . import flops
from .modes import is_eager, is_exporting_onnx, is_transformed, mark_changed


def refuse(*_: object) -> NoReturn:
    raise RuntimeError(
        "causal_conv1d_draft, causal_conv1d_update and causal_conv1d_prefill have no gradient. To "
        "train in chunks, call causal_conv1d_fn with initial_states and return_final_states=True."
    )


class NoGradient(torch.autograd.Function):
    """For eager calls."""

    @staticmethod
    def forward(ctx: Any, op: str, *arguments: Any) -> Tensor:
        out = getattr(BACKENDS[arguments[0].device], op)(*arguments)
        mark_changed(changed_by(op, arguments))
        return out

    backward = staticmethod(refuse)  # type: ignore[assignment]


def run_without_gradient(op: str, x: Tensor, *others: Any) -> Tensor:
    """Runs "update", "prefill" or "draft" where autograd or a tracer sees the call."""
    if is_eager(x):
        return NoGradient.apply(op, x, *others)
    (call,) = OPS[op](x, *others)
    getattr(_checks, op)(call)
    if is_transformed():
        warn_transformed(x.device)
        out = as_output(getattr(pool_formulas, op)(call), x)
        if out.requires_grad:
            out.register_hook(refuse)
        return out
    if is_exporting_onnx():
        return getattr(pool_formulas, op)(call).to(x.dtype)
    flops.register()
    with torch.no_grad():
        out = getattr(ops, f"conv_{op}").default(*call)
    return refusing(out, call)


def refusing(out: Tensor, call: PoolCall) -> Tensor:
    """Makes a backward raise that leads from an op's output to an argument."""
    for source in (call.x, call.conv_state, call.weight, call.bias):
        if source is not None and source.requires_grad and torch.is_grad_enabled():
            out = ops.without_gradient.default(out, source)
    return out
