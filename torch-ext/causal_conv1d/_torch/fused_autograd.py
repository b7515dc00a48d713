"""The gradient of a fused convolution, shared by eager calls and by the registered op.

Only the inputs are saved. The backward computes the prologue and the convolution again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import FUSION_OPTION_COUNT, OPTION_COUNT, Conv
from .._backends import BACKENDS, formulas, fused
from .._fusions import Fusion, after_prologue, split_fused
from .._ops import ops
from .._results import Gradients
from . import autograd, flops
from .modes import EAGER_TYPES, is_eager

_NO_GRADIENTS = (None,) * (OPTION_COUNT + FUSION_OPTION_COUNT + 1)  # One is for `final_dtype`.


def _save(ctx: Any, tensors: Sequence[Any], conv: Conv, fuse: Fusion, with_final: bool) -> None:
    ctx.save_for_backward(*tensors)
    ctx.options = conv.options(), fuse, with_final
    ctx.set_materialize_grads(False)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
    fuse, conv, final_dtype = split_fused("forward", inputs)
    _save(ctx, conv.tensors(), conv, fuse, final_dtype is not None)


def _zeros(x: Tensor, channels: int) -> Tensor:
    return x.new_zeros(()).expand(x.shape[0], channels, x.shape[2])


def _gradients(
    conv: Conv, fuse: Fusion, given: Sequence[Any], dfinal: Tensor | None, with_dinitial: bool
) -> Gradients:
    x, sizes = conv.x, fuse._sizes(conv.x)
    given = given[: len(sizes)]
    douts = [_zeros(x, size) if dout is None else dout for dout, size in zip(given, sizes)]
    if all(dout is None for dout in given):  # Then a NaN in the output must reach no gradient.
        inner, _ = after_prologue(conv, fuse)
        results = autograd.differentiate(inner, None, dfinal, with_dinitial)
        return results._replace(dx=fuse._dx(x, lambda: douts[0], douts, results.dx))
    if any(autograd.needs_formulas(dout, dfinal) for dout in douts):
        return fused.composed_gradients(
            conv,
            fuse,
            douts,
            convolve=lambda inner: formulas.conv(inner, with_final=False)[0].to(x.dtype),
            differentiate=lambda inner, dy: formulas.gradients(inner, dy, dfinal, with_dinitial),
        )
    if type(x) in EAGER_TYPES and all(map(is_eager, douts)):
        return fused.backward(BACKENDS[x.device], conv, fuse, douts, dfinal, with_dinitial)
    flops.register()
    own, options = (douts, dfinal, with_dinitial), (*conv.options(), *fuse._options())
    dx, dweight, dbias, dinitial = ops.conv_fused_backward.default(*conv.tensors(), *own, *options)
    return Gradients(
        dx, dweight, None if conv.bias is None else dbias, dinitial if with_dinitial else None
    )


def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
    """`upstream` begins with the outputs' gradients and ends with that of the final states."""
    options, fuse, with_final = ctx.options
    conv, dfinal = Conv(*ctx.saved_tensors, *options), upstream[-1] if with_final else None
    with_dinitial = ctx.needs_input_grad[autograd.INITIAL_STATES]
    dx, dweight, dbias, dinitial = _gradients(conv, fuse, upstream, dfinal, with_dinitial)
    return dx, dweight, dbias, None, None, dinitial, *_NO_GRADIENTS


class FusedCausalConv1d(torch.autograd.Function):
    """Takes results that a fused kernel has made already, as a declined call needs no node."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Any, ...]:
        """Takes a `Conv`'s tensors, for autograd to see, then the `Conv`, `fuse` and results."""
        *tensors, conv, fuse, (outs, final_states) = arguments
        _save(ctx, tensors, conv, fuse, final_states is not None)
        return *outs, final_states

    backward = staticmethod(backward)  # type: ignore[assignment]
