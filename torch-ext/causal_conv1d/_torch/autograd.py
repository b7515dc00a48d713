"""The convolution's gradient, shared by eager calls and by the registered op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import IDENTITY, OPTION_COUNT, Conv, split_conv
from .._backends import BACKENDS, formulas
from .._ops import ops
from .._results import Gradients
from . import flops
from .modes import EAGER_TYPES, is_batched_gradient, is_eager, is_transformed, require_same_shape

INITIAL_STATES = Conv._fields.index("initial_states")
_NO_GRADIENTS = (None,) * (OPTION_COUNT + 1)  # The one is for `final_dtype`.


def gradients(
    conv: Conv,
    dout: Tensor,
    dfinal_states: Tensor | None = None,
    with_dinitial: bool = False,
    dx: Tensor | None = None,
) -> Gradients:
    """Not differentiable. A given `dx` is filled."""
    if is_eager(dout) and type(conv.x) in EAGER_TYPES:
        return BACKENDS[conv.x.device].conv_backward(conv, dout, dfinal_states, with_dinitial, dx)
    flops.register()
    own = (dout, dfinal_states, with_dinitial)
    results = Gradients(*ops.conv_backward.default(*conv.tensors(), *own, *conv.options()))
    if dx is not None:
        require_same_shape(dx, results.dx)
    return Gradients(
        results.dx if dx is None else dx.copy_(results.dx),
        results.dweight,
        None if conv.bias is None else results.dbias,
        results.dinitial_states if with_dinitial else None,
    )


def _save(ctx: Any, tensors: Sequence[Any], conv: Conv, final_dtype: torch.dtype | None) -> None:
    """Saves no output, so the caller may change them in place."""
    ctx.save_for_backward(*tensors)
    ctx.options = final_dtype, conv.options()
    ctx.set_materialize_grads(False)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    conv, final_dtype = split_conv(*inputs)
    _save(ctx, conv.tensors(), conv, final_dtype)


def needs_formulas(dout: Tensor, dfinal: Tensor | None) -> bool:
    """Only they can be differentiated again, or batched. Autograd rounds their results."""
    return torch.is_grad_enabled() or is_transformed() or is_batched_gradient(dout, dfinal)


def differentiate(
    conv: Conv, dout: Tensor | None, dfinal: Tensor | None, with_dinitial: bool
) -> Gradients:
    """`dout` is None if the output is unused."""
    if dout is None:
        # The final state is a copy of inputs, so a NaN among them must not reach a gradient.
        zeros, linear = conv.x.new_zeros(()).expand_as(conv.x), conv.replace(activation=IDENTITY)
        results = differentiate(linear, zeros, dfinal, with_dinitial)
        return results._replace(dweight=torch.zeros_like(results.dweight))
    if needs_formulas(dout, dfinal):
        return formulas.gradients(conv, dout, dfinal, with_dinitial)
    return gradients(conv, dout, dfinal, with_dinitial)


def backward(ctx: Any, dout: Tensor | None, dfinal: Tensor | None = None) -> tuple[Any, ...]:
    final_dtype, options = ctx.options
    conv = Conv(*ctx.saved_tensors, *options)
    if final_dtype is None:
        dfinal = None
    with_dinitial = ctx.needs_input_grad[INITIAL_STATES]
    dx, dweight, dbias, dinitial = differentiate(conv, dout, dfinal, with_dinitial)
    return dx, dweight, dbias, None, None, dinitial, *_NO_GRADIENTS


class CausalConv1d(torch.autograd.Function):
    """The op `conv` for eager calls, without its two trips through the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        """Takes a `Conv`'s tensors, for autograd to see, then the `Conv` and `final_dtype`."""
        *tensors, conv, final_dtype = arguments
        results = BACKENDS[conv.x.device].conv(conv, final_dtype)
        _save(ctx, tensors, conv, final_dtype)
        return results

    backward = staticmethod(backward)  # type: ignore[assignment]
