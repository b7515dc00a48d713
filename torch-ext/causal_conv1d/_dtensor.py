"""Runs a convolution on each rank's shard of a DTensor. Rows and channels need no exchange."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._tensors import Inputs, strides_like

# Where an argument has each axis of `x` that it shares: rows are 0, and channels 1.
_LIKE_X = {0: 0, 1: 1}
_AXES: tuple[dict[int, int], ...] = (_LIKE_X, {1: 0}, {1: 0}, {0: 0}, {}, _LIKE_X)  # as in Inputs


def is_dtensor(x: object) -> bool:
    """Without importing the class, which takes a second."""
    return hasattr(x, "device_mesh")


def on_shards(
    route: Callable[..., Any],
    inputs: Inputs,
    final_dtype: torch.dtype | None,
    activation: int,
    dilation: int,
) -> tuple[Tensor, Tensor | None]:
    """The other arguments are moved to suit `x`. A plain tensor counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x: Any = inputs.x
    mesh = x.device_mesh
    cuts = [_cut_axis(placement, inputs) for placement in x.placements]

    def placements(axes: dict[int, int], without_the_axis: Any) -> list[Any]:
        return [
            Replicate() if cut is None else Shard(axes[cut]) if cut in axes else without_the_axis
            for cut in cuts
        ]

    def local(tensor: Any, axes: dict[int, int]) -> Any:
        if tensor is None:
            return None
        if not is_dtensor(tensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * len(cuts))
        tensor = tensor.redistribute(mesh, placements(axes, Replicate()))
        # Where ranks share a filter, each has only its own rows' part of the gradient.
        return tensor.to_local(grad_placements=placements(axes, Partial()))

    def joined(shard: Tensor, shape: Any, strides: tuple[int, ...]) -> Tensor:
        layout = placements(_LIKE_X, None)
        return DTensor.from_local(shard, mesh, layout, shape=torch.Size(shape), stride=strides)

    shards = Inputs(*[local(tensor, axes) for tensor, axes in zip(inputs, _AXES)])
    out, final_states = route(shards, final_dtype, activation, dilation)
    out = joined(out, x.shape, strides_like(x))
    if final_dtype is None:
        return out, None
    sequences = x.shape[0] if inputs.cu_seqlens is None else final_states.shape[0]
    channels, columns = x.shape[1], final_states.shape[2]
    return out, joined(
        final_states, (sequences, channels, columns), (columns * channels, 1, channels)
    )


def _cut_axis(placement: Any, inputs: Inputs) -> int | None:
    """The axis of `x` that one dimension of the mesh cuts. A partial sum is completed first."""
    if placement.is_replicate() or placement.is_partial():
        return None
    if placement.is_shard(1):
        return 1
    if placement.is_shard(0) and inputs.cu_seqlens is None:
        return 0
    raise ValueError(
        "x must be sharded over its channels or, without cu_seqlens, its batch, "
        f"got {placement!r}. To split sequences across ranks, call causal_conv1d_sequence_parallel."
    )
