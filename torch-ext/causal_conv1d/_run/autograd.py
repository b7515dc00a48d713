"""The convolution's gradient, for eager calls and for the registered ops. Only inputs are saved."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._backends import BACKENDS, formulas
from .._backends.compose import compose, compose_gradients
from .._core.activations import IDENTITY
from .._core.calls import Backward, Conv, replace
from .._core.fusion import UNFUSED
from .._core.kinds import check
from .._core.modes import (
    EAGER_TYPES,
    is_batched_gradient,
    is_eager,
    is_transformed,
    require_same_shape,
)
from .._core.results import Gradients, as_gradients
from . import ops

_INITIAL_STATES = Conv._fields.index("initial_states")


def convolve(conv: Conv) -> list[Tensor]:
    """For an eager call. Where no kernel has its fusion, autograd sees each step."""
    results = BACKENDS[conv.x.device].serve(conv)
    if not results:
        return compose(conv, convolve)
    return _AttachBackward.apply(*conv.inputs(), conv, results)


def save(ctx: Any, conv: Conv) -> None:
    ctx.save_for_backward(*conv.inputs())
    ctx.options = conv.activation, conv.dilation, conv.final_dtype is not None, conv.fuse
    ctx.set_materialize_grads(False)


def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
    """`upstream` begins with the outputs' gradients, and ends with that of any final states."""
    activation, dilation, has_final_states, fuse = ctx.options
    inputs, needed = ctx.saved_tensors, ctx.needs_input_grad
    douts = upstream[: len(fuse._sizes(inputs[0]))]
    dfinal = upstream[-1] if has_final_states else None
    fields = *inputs, activation, dilation, douts, dfinal, needed[_INITIAL_STATES], None, fuse
    dx, dweight, dbias, dinitial = _differentiate(Backward(*fields))
    return dx, dweight, dbias, None, None, dinitial, *[None] * (len(needed) - len(inputs))


class _AttachBackward(torch.autograd.Function):
    """The kernel runs before `apply`, because it may decline. This only attaches the backward."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *_inputs, conv, results = arguments
        save(ctx, conv)
        return tuple(results)

    backward = staticmethod(backward)  # type: ignore[assignment]


def _differentiate(call: Backward) -> Gradients:
    """A `dout` is None where its output is unused."""
    for dout in call.douts:
        if dout is None:
            return _with_unused_outputs(call)
    # Only the formulas can be differentiated again, or batched. Autograd rounds their results.
    is_batched = any(map(is_batched_gradient, (*call.douts, call.dfinal_states)))
    if torch.is_grad_enabled() or is_transformed() or is_batched:
        return compose_gradients(call, lambda conv: formulas.conv(conv, False), _by_formula)
    return gradients(call)


def _by_formula(call: Backward) -> Gradients:
    return formulas.gradients(call.forward(), call.douts[0], call.dfinal_states, call.with_dinitial)


def _with_unused_outputs(call: Backward) -> Gradients:
    x, fuse = call.x, call.fuse

    def zeros(channels: int) -> Tensor:
        return x.new_zeros(()).expand(x.shape[0], channels, x.shape[2])

    douts = [zeros(size) if d is None else d for d, size in zip(call.douts, fuse._sizes(x))]
    if any(dout is not None for dout in call.douts):
        return _differentiate(replace(call, douts=douts))
    # The final states are copies of inputs, so a NaN in the unused output must reach no gradient.
    inputs, dy = fuse._prologue(x)[0], zeros(call.weight.shape[0])
    results = _differentiate(replace(call, x=inputs, douts=[dy], activation=IDENTITY, fuse=UNFUSED))
    dx = fuse._dx(x, lambda: dy, douts, results.dx)
    return results._replace(dx=dx, dweight=torch.zeros_like(results.dweight))


def gradients(call: Backward) -> Gradients:
    """They are not differentiable."""
    if type(call.x) in EAGER_TYPES and all(map(is_eager, call.douts)):
        return BACKENDS[call.x.device].gradients(call)
    check(call)
    dx, *others = ops.run(call)
    if call.dx is not None:
        require_same_shape(call.dx, dx)
        dx = call.dx.copy_(dx)
    return as_gradients(call, [dx, *others])
