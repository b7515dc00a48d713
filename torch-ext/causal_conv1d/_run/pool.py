"""Runs an update, a prefill or a draft. A backward through its output raises."""

from typing import Any

import torch
from torch import Tensor

from .._backends import BACKENDS, pool_formulas
from .._backends.compose import compose
from .._core.calls import PoolCall
from .._core.kinds import check
from .._core.modes import AUTOGRAD, DIRECT, ONNX, OP, TRANSFORM, may_be_checkpointed, mode_of
from .._core.results import as_output
from .._core.slow import warn_transformed
from .._ops import ops as registered
from . import ops, state_buffer


def run(call: PoolCall) -> Any:
    """Returns what the public function does."""
    mode = mode_of(call)
    if may_be_checkpointed():
        _refuse_second_run(call.conv_state)
    if mode == DIRECT:
        results = BACKENDS[call.x.device].run(call)
    elif mode == AUTOGRAD:
        if call.outs:
            check(call)  # It raises, as autograd would not see the writes.
        results = _NoGradient.apply(call, *call)
    else:
        check(call)
        results = compose(call, _PATHS[mode], keeps_fusion=mode == OP and ops.may_fuse(call))
    outs = call.outs or results
    return tuple(outs) if call.fuse._has_parts else outs[0]


def _refuse_second_run(pool: Tensor) -> None:
    # A compiler may give the op on a pool a copy. It can't do that to `snapshot`, which only reads.
    if torch.compiler.is_dynamo_compiling() and isinstance(pool, Tensor):
        pool.detach().copy_(registered.snapshot.default(pool.detach(), True))
    state_buffer.refuse_second_run(pool, pool)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: PoolCall, *_fields: Any) -> tuple[Tensor, ...]:
        return tuple(BACKENDS[call.x.device].run(call))

    backward = staticmethod(ops.refuse_gradient)  # type: ignore[assignment]


def _as_op(call: PoolCall) -> list[Tensor]:
    with torch.no_grad():
        outs = ops.run(call)
    for source in (call.x, call.conv_state, call.weight, call.bias):
        if source is not None and source.requires_grad and torch.is_grad_enabled():
            outs = [registered.without_gradient.default(out, source) for out in outs]
    return outs


def _under_transform(call: PoolCall) -> list[Tensor]:
    warn_transformed(call.x.device)
    out = as_output(pool_formulas.run(call), call.x)
    if out.requires_grad:
        out.register_hook(ops.refuse_gradient)
    return [out]


def _for_onnx(call: PoolCall) -> list[Tensor]:
    return [pool_formulas.run(call).to(call.x.dtype)]


_PATHS = {OP: _as_op, TRANSFORM: _under_transform, ONNX: _for_onnx}
