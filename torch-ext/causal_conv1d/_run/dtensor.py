"""Runs a convolution on each rank's shard of a DTensor. No input crosses between ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.calls import Conv, replace
from .._core.results import strides_like, widened

# Where an argument has each axis of `x` that it shares: the batch is 0, and channels are 1.
_LIKE_X = {0: 0, 1: 1}
_LIKE_FILTER = {1: 0}
_AXES: dict[str, dict[int, int]] = {
    "x": _LIKE_X,
    "weight": _LIKE_FILTER,
    "bias": _LIKE_FILTER,
    "seq_idx": {0: 0},
    "cu_seqlens": {},
    "initial_states": _LIKE_X,
}


def is_dtensor(x: object) -> bool:
    """Without importing the class, which takes a second."""
    return hasattr(x, "device_mesh")


def on_shards(path: Callable[[Conv], list[Tensor]], conv: Conv) -> list[Tensor]:
    """The other arguments are moved to suit `x`. A plain tensor counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x: Any = conv.x
    mesh = x.device_mesh
    cuts = [_cut_axis(placement, conv) for placement in x.placements]

    def placements(axes: dict[int, int], without_the_axis: Any) -> list[Any]:
        return [
            Replicate() if cut is None else Shard(axes[cut]) if cut in axes else without_the_axis
            for cut in cuts
        ]

    def local(tensor: Any, axes: dict[int, int]) -> Any:
        if tensor is None:
            return None
        if axes == _LIKE_FILTER and 0 in cuts:
            # Each rank has only a part of the gradient, which must not be rounded before the sum.
            tensor = widened(tensor)
        if not is_dtensor(tensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * len(cuts))
        tensor = tensor.redistribute(mesh, placements(axes, Replicate()))
        return tensor.to_local(grad_placements=placements(axes, Partial()))

    def joined(shard: Tensor, shape: Any, strides: tuple[int, ...]) -> Tensor:
        layout = placements(_LIKE_X, None)
        return DTensor.from_local(shard, mesh, layout, shape=torch.Size(shape), stride=strides)

    shards = {name: local(getattr(conv, name), axes) for name, axes in _AXES.items()}
    out, *states = path(replace(conv, **shards))
    results = [joined(out, x.shape, strides_like(x))]
    for shard in states:
        sequences = x.shape[0] if conv.cu_seqlens is None else shard.shape[0]
        channels, columns = x.shape[1], shard.shape[2]
        shape = sequences, channels, columns
        results.append(joined(shard, shape, (columns * channels, 1, channels)))
    return results


def _cut_axis(placement: Any, conv: Conv) -> int | None:
    """The axis of `x` that one dimension of the mesh cuts. A partial sum is completed first."""
    if placement.is_replicate() or placement.is_partial():
        return None
    if placement.is_shard(1) or (placement.is_shard(0) and conv.cu_seqlens is None):
        return placement.dim
    raise ValueError(
        "x must be sharded over its channels or, without cu_seqlens, its batch, "
        f"got {placement!r}. To split sequences across ranks, call causal_conv1d_sequence_parallel."
    )
