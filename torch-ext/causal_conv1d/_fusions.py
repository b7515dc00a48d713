"""The elementwise steps that a call can take in with its convolution.

A fusion is a prologue, the unfused call and an epilogue. That composition defines it, and serves
every call that has no fused kernel. _core/fusion.py explains the hooks.
"""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._core.checks import ArgumentError, as_integer
from ._core.fusion import Fusion, Recompute
from ._core.modes import is_known
from ._core.results import as_fused_output, widened

# The values of an op's `fusion`, and the most outputs that an op has. fusion.h has the same codes.
_GATED, _RESIDUAL, _SPLIT = range(1, 4)
MAX_PARTS = 4


@dataclasses.dataclass(frozen=True)
class Gated(Fusion):
    """`b, c, v = x.chunk(3, dim=1)`, then `c * conv(b * v)`.

    `x` has 3 D channels. The filter, the output and the states, which hold `b * v`, have D.
    """

    _slices = 3

    def _arguments(self) -> tuple[Any, ...]:
        return _GATED, (), (), 0.0

    def _check(self, x: Tensor, weight: Tensor) -> None:
        has_rows = isinstance(weight, Tensor) and not weight.is_nested and weight.dim() == 2
        channels = weight.shape[0] if has_rows else x.shape[1] // 3
        if is_known(x.shape[1] != 3 * channels):
            raise ArgumentError(
                f"x must have 3 channels for each row of weight with fuse=Gated(), "
                f"so {3 * channels}, got shape {tuple(x.shape)}"
            )

    def _streams(self, x: Tensor) -> list[Tensor]:
        return _split(x, [x.shape[1] // 3] * 3)

    def _prologue(self, x: Tensor) -> tuple[Tensor, Tensor]:
        b, c, v = self._streams(x)
        return b * v, c

    def _epilogue(self, skip: Tensor, y: Tensor) -> list[Tensor]:
        return [as_fused_output(skip * y, skip)]

    def _dy(self, x: Tensor, y: Recompute, douts: Sequence[Tensor]) -> Tensor:
        _, c, _ = self._streams(x)
        return c * douts[0]

    def _dx(self, x: Tensor, y: Recompute, douts: Sequence[Tensor], dinput: Tensor) -> Tensor:
        b, _, v = self._streams(x)
        return _join([v * dinput, y() * douts[0], b * dinput], x)


@dataclasses.dataclass(frozen=True)
class Residual(Fusion):
    """`x + conv(x)`."""

    def _arguments(self) -> tuple[Any, ...]:
        return _RESIDUAL, (), (), 0.0

    def _epilogue(self, skip: Tensor, y: Tensor) -> list[Tensor]:
        return [as_fused_output(y + skip, skip)]

    def _dx(self, x: Tensor, y: Recompute, douts: Sequence[Tensor], dinput: Tensor) -> Tensor:
        return dinput + douts[0]


@dataclasses.dataclass(frozen=True)
class Split(Fusion):
    """`conv(x).split(sizes, dim=1)`, with each part dense in the layout of `x`.

    Args:
        sizes: the channels of each part. They add up to D.
        l2norm: a head size or None for each part. A head h becomes `h * rsqrt(sum(h * h) + eps)`.
    """

    sizes: Sequence[int]
    l2norm: Sequence[int | None] | None = None
    eps: float = 1e-6
    _has_parts = True

    def __post_init__(self) -> None:
        sizes = tuple(as_integer("each of sizes", size) for size in _listed("sizes", self.sizes))
        if not sizes or any(size < 1 for size in sizes):
            raise ArgumentError(f"sizes must be one or more positive numbers, got {sizes}")
        object.__setattr__(self, "sizes", sizes)
        if self.l2norm is not None:
            object.__setattr__(self, "l2norm", _checked_heads(self.l2norm, sizes))
        if not isinstance(self.eps, (float, numbers.Real)):
            raise TypeError(f"eps must be a number, got {type(self.eps).__name__}")
        if not 0 <= self.eps < math.inf:
            raise ArgumentError(f"eps must be finite and at least 0, got {self.eps}")
        object.__setattr__(self, "eps", float(self.eps))

    def _head_sizes(self) -> list[int]:
        """0 for a part that is not normalised."""
        return [head or 0 for head in self.l2norm or [None] * len(self.sizes)]

    def _arguments(self) -> tuple[Any, ...] | None:
        fits = len(self.sizes) <= MAX_PARTS
        return (_SPLIT, self.sizes, self._head_sizes(), self.eps) if fits else None

    def _check(self, x: Tensor, weight: Tensor) -> None:
        if is_known(sum(self.sizes) != x.shape[1]):
            raise ArgumentError(
                f"the sizes of fuse must add up to the {x.shape[1]} channels of x, got {self.sizes}"
            )

    def _sizes(self, x: Tensor) -> Sequence[int]:
        return self.sizes

    def _inverse_norms(self, heads: Tensor) -> Tensor:
        return ((heads * heads).sum(-1, keepdim=True) + self.eps).rsqrt()

    def _epilogue(self, skip: Tensor, y: Tensor) -> list[Tensor]:
        parts = []
        for part, head_size in zip(_split(y, self.sizes), self._head_sizes()):
            if head_size:
                heads = _as_heads(part, head_size)
                part = _like_part(heads * self._inverse_norms(heads), part)
            parts.append(as_fused_output(part, skip, copy=not head_size))
        return parts

    def _dy(self, x: Tensor, y: Recompute, douts: Sequence[Tensor]) -> Tensor:
        if not any(self._head_sizes()):
            return _join(douts, x)
        dparts = []
        for part, dout, head_size in zip(_split(y(), self.sizes), douts, self._head_sizes()):
            if head_size:
                heads, dunits = _as_heads(part, head_size), _as_heads(dout, head_size)
                scales = self._inverse_norms(heads)
                units = heads * scales
                along = (dunits * units).sum(-1, keepdim=True)
                dout = _like_part(scales * (dunits - along * units), part)
            dparts.append(dout)
        return _join(dparts, x)


def _listed(name: str, values: Any) -> Sequence[Any]:
    if not isinstance(values, (tuple, list)):
        raise TypeError(f"{name} must be a tuple or a list, got {type(values).__name__}")
    return values


def _checked_heads(l2norm: Any, sizes: Sequence[int]) -> tuple[int | None, ...]:
    if any(isinstance(head, bool) for head in _listed("l2norm", l2norm)):  # True would mean 1.
        raise TypeError("l2norm must have a head size or None for each part, got bool")
    heads = tuple(None if head is None else as_integer("each of l2norm", head) for head in l2norm)
    if len(heads) != len(sizes) or any(
        head is not None and (head < 1 or size % head != 0) for size, head in zip(sizes, heads)
    ):
        raise ArgumentError(
            f"l2norm must have None, or a head size that divides it, for each of the sizes "
            f"{sizes}, got {heads}"
        )
    return heads


def _split(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """By channels. Autograd joins the gradients along the same axis, and so keeps the layout."""
    if is_known(x.stride(1) == 1):
        return [part.transpose(1, -1) for part in x.transpose(1, -1).split(list(sizes), -1)]
    return list(x.split(list(sizes), 1))


def _join(parts: Sequence[Tensor], x: Tensor) -> Tensor:
    if is_known(x.stride(1) == 1):
        return torch.cat([part.transpose(1, -1) for part in parts], -1).transpose(1, -1)
    return torch.cat(list(parts), 1)


def _as_heads(part: Tensor, head_size: int) -> Tensor:
    """(batch, tokens, heads, head_size), in float32 or wider."""
    tokens = widened(part.transpose(1, -1))
    return tokens.reshape(*tokens.shape[:-1], part.shape[1] // head_size, head_size)


def _like_part(heads: Tensor, part: Tensor) -> Tensor:
    return heads.to(part.dtype).reshape(*heads.shape[:-2], part.shape[1]).transpose(1, -1)


def from_arguments(fusion: int, sizes: list[int], head_sizes: list[int], eps: float) -> Fusion:
    """The inverse of `Fusion._arguments`."""
    if fusion == _SPLIT:
        return Split(sizes, [head or None for head in head_sizes], eps)
    return {_GATED: Gated, _RESIDUAL: Residual}[fusion]()


def as_fusion(fuse: object) -> Fusion:
    if isinstance(fuse, Fusion):
        return fuse
    got = f"the class {fuse.__name__}" if isinstance(fuse, type) else type(fuse).__name__
    if got in ("Gated", "Residual", "Split"):
        raise TypeError(
            f"fuse must come from the same pip package or hub kernel as the function, "
            f"{__package__}, got the {got} of {type(fuse).__module__}"
        )
    raise TypeError(f"fuse must be Gated(), Residual(), Split(...) or None, got {got}")
