"""The convolution's gradient, for eager calls and for the registered ops. Only inputs are saved."""

from typing import Any

import torch
from torch import Tensor

from .._backends import BACKENDS, formulas
from .._backends.compose import compose, compose_gradients
from .._core.activations import IDENTITY
from .._core.calls import Backward, Conv, replace
from .._core.fusion import UNFUSED
from .._core.kinds import check
from .._core.modes import EAGER_TYPES, is_batched, is_eager, is_transformed, require_same_shape
from .._core.results import Gradients, as_gradients
from . import ops


def convolve(conv: Conv) -> list[Tensor]:
    """For an eager call. Where no kernel has its fusion, autograd sees each step."""
    x, weight, bias, seq_idx, cu_seqlens, states, activation, dilation, _, dtype, _, fuse = conv
    backend = BACKENDS[x.device]
    if fuse is UNFUSED and dtype is None:
        results = [
            backend.plain_forward(
                x, weight, bias, seq_idx, cu_seqlens, states, activation, dilation, None
            )
        ]
    elif not (results := backend.serve(conv)):
        return compose(conv, convolve)
    return _AttachBackward.apply(x, weight, bias, states, (conv, results))


class _AttachBackward(torch.autograd.Function):
    """The kernel runs before `apply`, because it may decline. This only attaches the backward."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        conv, results = arguments[-1]
        save(ctx, conv, len(results) - (conv.final_dtype is not None))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        return *backward(ctx, upstream), None


def save(ctx: Any, conv: Conv, outputs: int) -> None:
    ctx.save_for_backward(*conv.inputs())
    with_dinitial = conv.initial_states is not None and conv.initial_states.requires_grad
    has_final_states = conv.final_dtype is not None
    ctx.saved = conv.activation, conv.dilation, conv.fuse, outputs, has_final_states, with_dinitial
    ctx.set_materialize_grads(False)


def backward(ctx: Any, upstream: tuple[Any, ...]) -> Gradients:
    """`upstream` begins with the outputs' gradients, and ends with that of any final states."""
    activation, dilation, fuse, outputs, has_final_states, with_dinitial = ctx.saved
    dfinal = upstream[-1] if has_final_states else None
    own = activation, dilation, upstream[:outputs], dfinal, with_dinitial, None, fuse
    return _differentiate(Backward._make(ctx.saved_tensors + own))


def _differentiate(call: Backward) -> Gradients:
    """A `dout` is None where its output is unused."""
    for dout in call.douts:
        if dout is None:
            return _with_unused_outputs(call)
    # Only the formulas can be differentiated again, or batched. Autograd rounds their results.
    if torch.is_grad_enabled() or is_transformed() or is_batched(call.douts, call.dfinal_states):
        return compose_gradients(call, lambda conv: formulas.conv(conv, False), formulas.gradients)
    return gradients(call)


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
