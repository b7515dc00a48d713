"""Whether tensors share memory. The answers are exact, so slices of one buffer may interleave.

An axis is its stride in bytes and its last index. Two elements meet where the indices of all the
axes can add up to the distance between them, and a search from the widest stride finds that out.
"""

import math

from torch import Tensor

from .modes import address_of, is_known

Axes = list[tuple[int, int]]


def _axes(tensor: Tensor) -> Axes:
    itemsize = tensor.itemsize
    return [(stride * itemsize, size - 1) for stride, size in zip(tensor.stride(), tensor.shape)]


def _reach(axes: Axes) -> int:
    return sum([stride * last for stride, last in axes])


def _has_offset_between(axes: Axes, low: int, high: int) -> bool:
    if high < 0 or low > _reach(axes):
        return False
    stride = max([stride for stride, last in axes if last], default=0)
    if stride == 0:
        return True
    if high - high % math.gcd(*[stride for stride, last in axes if last]) < low:
        return False
    last = sum([last for other, last in axes if other == stride])
    inner = [axis for axis in axes if axis[0] < stride]
    indices = range(max(-((_reach(inner) - low) // stride), 0), min(last, high // stride) + 1)
    return any(_has_offset_between(inner, low - i * stride, high - i * stride) for i in indices)


def overlaps(tensor: Tensor, other: Tensor) -> bool:
    """A traced tensor has no address, and overlaps only itself."""
    first, other_first = address_of(tensor), address_of(other)
    if not (first and other_first):
        return tensor is other and not is_known(tensor.numel() == 0)
    earlier = tensor if first < other_first else other
    if abs(first - other_first) >= earlier.untyped_storage().nbytes():  # as is usual
        return False
    # Counted back from the other's last element, its indices add to those of the first tensor.
    distance = other_first + _reach(_axes(other)) - first
    low, high = distance - tensor.itemsize + 1, distance + other.itemsize - 1
    return _has_offset_between(_axes(tensor) + _axes(other), low, high)


def overlaps_itself(tensor: Tensor) -> bool:
    """Windows, which alone have four axes, may have one stride for their steps and columns."""
    if not address_of(tensor):
        sizes = zip(tensor.shape, tensor.stride())
        is_expanded = any(is_known(stride == 0) and is_known(size > 1) for size, stride in sizes)
        return is_expanded and is_known(tensor.numel() > 0)
    axes, reach = _axes(tensor), 0
    if len(axes) == 4 and axes[1][0] == axes[3][0]:
        axes[1] = axes[1][0], axes[1][1] + axes.pop()[1]
    axes.sort()
    # Whether some steps along an axis are undone by steps, either way, along narrower ones.
    for count, (stride, last) in enumerate(axes):
        if last and reach >= stride:
            steps = [(stride, last - 1), *[(inner, 2 * most) for inner, most in axes[:count]]]
            if _has_offset_between(steps, reach - stride, reach - stride):
                return True
        reach += stride * last
    return False


def is_same(tensor: Tensor, other: Tensor) -> bool:
    """Whether two tensors of one shape are the same elements."""
    if tensor is other or not 0 != address_of(tensor) == address_of(other):
        return tensor is other
    steps = zip(tensor.shape, tensor.stride(), other.stride())
    return tensor.dtype == other.dtype and all(size == 1 or a == b for size, a, b in steps)
