"""Allocates results, with the same strides on every backend, real or fake."""

from typing import NamedTuple

import torch
from torch import Tensor

from .calls import Backward, Conv
from .modes import is_known


class Gradients(NamedTuple):
    dx: Tensor
    dweight: Tensor
    dbias: Tensor | None
    dinitial_states: Tensor | None


def strides_like(x: Tensor) -> tuple[int, ...]:
    """Those of `torch.empty_like(x)`, with no allocation and no gap for an axis that vmap hides."""
    return torch.empty_like(torch.empty_strided(x.shape, x.stride(), device="meta")).stride()


def _axis_order(x: Tensor) -> list[int]:
    """From the outermost. Dynamo cannot sort symbolic strides."""
    strides = strides_like(x)
    order: list[int] = []
    for axis, stride in enumerate(strides):
        order.insert(sum(1 for other in order if strides[other] >= stride), axis)
    return order


def _dense(values: Tensor, order: list[int], copy: bool = False) -> Tensor:
    values = values.permute(order)
    values = values.clone(memory_format=torch.contiguous_format) if copy else values.contiguous()
    return values.permute([order.index(axis) for axis in range(len(order))])


def widened(tensor: Tensor) -> Tensor:
    """In float32, unless it is wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def as_output(values: Tensor, x: Tensor) -> Tensor:
    """`values` with an output's dtype and strides. Under vmap they may be batched, and `x` not."""
    return _dense(values.to(x.dtype), _axis_order(x))


def as_fused_output(values: Tensor, x: Tensor, copy: bool = False) -> Tensor:
    """Dense in the layout of `x`. Channel-last has the batch outermost, as the kernels do."""
    is_channel_last = is_known(x.stride(1) == 1)
    return _dense(values, [0, *range(2, x.dim()), 1] if is_channel_last else _axis_order(x), copy)


def new_states(x: Tensor, sequences: int, columns: int, dtype: torch.dtype) -> Tensor:
    """With channel stride 1. Not a view, as autograd would forbid changing one in place."""
    channels = x.shape[1]
    # The builtin is faster, but would guard on a symbolic size.
    larger = max if type(channels) is type(columns) is int else torch.sym_max
    pitch = larger(channels, 1)
    strides = (larger(columns, 1) * pitch, 1, pitch)
    return x.new_empty_strided((sequences, channels, columns), strides, dtype=dtype)


def new_conv_states(conv: Conv, dtype: torch.dtype) -> Tensor:
    x, cu_seqlens = conv.x, conv.cu_seqlens if conv.seq_idx is None else None
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return new_states(x, sequences, conv.history(), dtype)


def new_gradients(call: Backward) -> Gradients:
    states = call.x if call.initial_states is None else call.initial_states
    return Gradients(
        torch.empty_like(call.x) if call.dx is None else call.dx,
        torch.empty_like(call.weight),
        None if call.bias is None else torch.empty_like(call.bias),
        new_conv_states(call.forward(), states.dtype) if call.with_dinitial else None,
    )


def as_gradients(call: Backward, results: list[Tensor]) -> Gradients:
    dx, dweight, *optional = results
    dbias = None if call.bias is None else optional[0]
    return Gradients(dx, dweight, dbias, optional[-1] if call.with_dinitial else None)
