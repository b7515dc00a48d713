"""The convolution's gradient, shared by plain eager calls and by the op."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _checks, _formulas
from ._backends import BACKENDS
from ._library import conv_on_backend, run_backward
from ._modes import is_batched_gradient, is_plain, is_transformed
from ._ops import add_op_namespace_prefix, ops


def gradients(x: Tensor, *arguments: Any, dx: Tensor | None = None) -> tuple[Any, ...]:
    """Takes the arguments of the op `conv_backward`. A result not asked for is None."""
    _, bias, _, _, _, dout, _, with_dinitial, _, _ = arguments
    if is_plain(x) and is_plain(dout) and not is_batched_gradient(dout):
        return run_backward(BACKENDS[x.device], x, *arguments, dx=dx)
    new_dx, dweight, dbias, dinitial = ops.conv_backward.default(x, *arguments)
    dx = new_dx if dx is None else dx.copy_(new_dx)
    return dx, dweight, None if bias is None else dbias, dinitial if with_dinitial else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    """Saves no output, so the caller may change them in place."""
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None = None) -> tuple[Any, ...]:
    inputs = ctx.saved_tensors
    final_dtype, activation, dilation = ctx.options
    if final_dtype is None:
        dfinal = None
    is_out_unused = dout is None
    if is_out_unused:
        # The final state is a copy of inputs, so a NaN among them must not reach a gradient.
        dout, activation = inputs[0].new_zeros(()).expand_as(inputs[0]), _checks.IDENTITY
    # The formulas can be differentiated again. Autograd rounds their results.
    compute = _formulas.gradients if torch.is_grad_enabled() or is_transformed() else gradients
    arguments = (*inputs, dout, dfinal, ctx.needs_input_grad[5], activation, dilation)
    dx, dweight, dbias, dinitial = compute(*arguments)
    if is_out_unused:
        dweight = torch.zeros_like(dweight)
    return dx, dweight, dbias, None, None, dinitial, None, None, None


torch.library.register_autograd(add_op_namespace_prefix("conv"), _backward, setup_context=_save)


class CausalConv1d(torch.autograd.Function):
    """The op `conv` for plain eager calls, without its two trips through the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        results = conv_on_backend(*inputs)
        _save(ctx, inputs)
        return results

    backward = staticmethod(_backward)  # type: ignore[assignment]


def fill_final_states(final_states_out: Tensor, final_states: Tensor) -> Tensor:
    """Returns a tensor with the values and the gradient of `final_states`: the first, if it can."""
    base = final_states_out._base
    owner = final_states_out if base is None else base
    if final_states_out.requires_grad and torch.is_grad_enabled():
        if final_states_out.is_leaf or owner.is_leaf:  # Autograd lets nothing write to a leaf.
            with torch.no_grad():
                final_states_out.copy_(final_states)
            return final_states
        if base is None and is_plain(final_states_out):
            # A buffer that is used again must not lead into the freed graph of an earlier step.
            final_states_out.detach_()
    return final_states_out.copy_(final_states)
