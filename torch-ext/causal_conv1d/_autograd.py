"""The convolution's gradient, shared by plain eager calls and by the op."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _checks, _formulas
from ._backends import BACKENDS
from ._library import run_backward, run_conv
from ._modes import PLAIN_TYPES, is_batched_gradient, is_plain, is_transformed
from ._ops import add_op_namespace_prefix, ops
from ._tensors import Gradients, Inputs

_INITIAL_STATES = Inputs._fields.index("initial_states")


def gradients(
    inputs: Inputs,
    dout: Tensor,
    dfinal_states: Tensor | None,
    with_dinitial: bool,
    activation: int,
    dilation: int,
    dx: Tensor | None = None,
) -> Gradients:
    """Not differentiable. A given `dx` is filled."""
    arguments = (dout, dfinal_states, with_dinitial, activation, dilation)
    if is_plain(dout) and type(inputs.x) in PLAIN_TYPES:
        return run_backward(BACKENDS[inputs.x.device], inputs, *arguments, dx)
    results = Gradients(*ops.conv_backward.default(*inputs, *arguments))
    return Gradients(
        results.dx if dx is None else dx.copy_(results.dx),
        results.dweight,
        None if inputs.bias is None else results.dbias,
        results.dinitial_states if with_dinitial else None,
    )


def _save(
    ctx: Any, inputs: Inputs, final_dtype: torch.dtype | None, activation: int, dilation: int
) -> None:
    """Saves no output, so the caller may change them in place."""
    ctx.save_for_backward(*inputs)
    ctx.options = final_dtype, activation, dilation
    ctx.set_materialize_grads(False)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    *tensors, final_dtype, activation, dilation = inputs
    _save(ctx, Inputs(*tensors), final_dtype, activation, dilation)


def _backward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None = None) -> tuple[Any, ...]:
    inputs = Inputs(*ctx.saved_tensors)
    final_dtype, activation, dilation = ctx.options
    if final_dtype is None:
        dfinal = None
    is_out_unused = dout is None
    if dout is None:
        # The final state is a copy of inputs, so a NaN among them must not reach a gradient.
        dout, activation = inputs.x.new_zeros(()).expand_as(inputs.x), _checks.IDENTITY
    arguments = (inputs, dout, dfinal, ctx.needs_input_grad[_INITIAL_STATES], activation, dilation)
    if torch.is_grad_enabled() or is_transformed() or is_batched_gradient(dout, dfinal):
        # These can be differentiated again, or batched. Autograd rounds them.
        dx, dweight, dbias, dinitial = _formulas.gradients(*arguments)
    else:
        dx, dweight, dbias, dinitial = gradients(*arguments)
    if is_out_unused:
        dweight = torch.zeros_like(dweight)
    return dx, dweight, dbias, None, None, dinitial, None, None, None


torch.library.register_autograd(
    add_op_namespace_prefix("conv"), _backward, setup_context=_setup_context
)


class CausalConv1d(torch.autograd.Function):
    """The op `conv` for plain eager calls, without its two trips through the dispatcher."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        initial_states: Tensor | None,
        final_dtype: torch.dtype | None,
        activation: int,
        dilation: int,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = Inputs(x, weight, bias, seq_idx, cu_seqlens, initial_states)
        results = run_conv(BACKENDS[x.device], inputs, final_dtype, activation, dilation)
        _save(ctx, inputs, final_dtype, activation, dilation)
        return results

    backward = staticmethod(_backward)  # type: ignore[assignment]
