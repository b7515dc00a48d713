"""A convolution's inputs, and its results with the same strides on every backend, real or fake."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class Inputs(NamedTuple):
    """The arguments that a forward and its backward both begin with."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None
    initial_states: Tensor | None


class Gradients(NamedTuple):
    dx: Tensor
    dweight: Tensor
    dbias: Tensor | None
    dinitial_states: Tensor | None


def with_flat_inputs(function: Callable[..., Result]) -> Callable[..., Result]:
    """Gives a function that begins with `Inputs` an op's signature, which lists them one by one."""
    count = len(Inputs._fields)
    return lambda *arguments: function(Inputs(*arguments[:count]), *arguments[count:])


def strides_like(x: Tensor) -> tuple[int, ...]:
    """Those of `torch.empty_like(x)`, with no allocation and no gap for an axis that vmap hides."""
    return torch.empty_like(torch.empty_strided(x.shape, x.stride(), device="meta")).stride()


def as_output(values: Tensor, x: Tensor) -> Tensor:
    """`values` with an output's dtype and strides. Under vmap they may be batched, and `x` not."""
    strides = strides_like(x)
    order: list[int] = []  # of the axes from the outermost. Dynamo cannot sort symbolic strides.
    for axis, stride in enumerate(strides):
        order.insert(sum(1 for other in order if strides[other] >= stride), axis)
    dense = values.to(x.dtype).permute(order).contiguous()
    return dense.movedim(list(range(x.dim())), order)


def new_states(x: Tensor, sequences: int, columns: int, dtype: torch.dtype) -> Tensor:
    """With channel stride 1. Not a view, as autograd would forbid changing one in place."""
    channels = x.shape[1]
    pitch = max(channels, 1)
    strides = (max(columns, 1) * pitch, 1, pitch)
    return x.new_empty_strided((sequences, channels, columns), strides, dtype=dtype)


def new_conv_states(inputs: Inputs, dilation: int, dtype: torch.dtype) -> Tensor:
    x, weight, _, seq_idx, cu_seqlens, _ = inputs
    sequences = x.shape[0] if cu_seqlens is None or seq_idx is not None else cu_seqlens.shape[0] - 1
    return new_states(x, sequences, (weight.shape[1] - 1) * dilation, dtype)


def new_gradients(
    inputs: Inputs, with_dinitial: bool, dilation: int, dx: Tensor | None = None
) -> Gradients:
    x, weight, bias, _, _, initial_states = inputs
    states_dtype = x.dtype if initial_states is None else initial_states.dtype
    return Gradients(
        torch.empty_like(x) if dx is None else dx,
        torch.empty_like(weight),
        None if bias is None else torch.empty_like(bias),
        new_conv_states(inputs, dilation, states_dtype) if with_dinitial else None,
    )
