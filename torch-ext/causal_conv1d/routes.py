"""Shows which GPU kernels a call launches, and lets tests and tuning force others."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from . import _backends

__all__ = ["Launch", "forced", "record"]


class Launch(NamedTuple):
    kernel: str
    blocks: int
    dtype: str  # of `x`
    keys: dict[str, int]  # the kernel's other template arguments


def _parse(line: str) -> Launch:
    kernel, blocks, dtype, *keys = line.split()
    pairs = (key.split("=") for key in keys)
    return Launch(kernel, int(blocks), dtype, {name: int(value) for name, value in pairs})


def _ops_for(device: torch.device | str) -> Any:
    try:
        return getattr(torch.ops, _backends.libraries.namespace_for(torch.device(device)))
    except _backends.Unavailable as reason:
        raise RuntimeError(f"device {device} has no native routes: {reason}") from None


@contextmanager
def record(device: torch.device | str = "cuda") -> Iterator[list[Launch]]:
    """Yields a list which, after the block, holds the launches that any thread made in it."""
    ops = _ops_for(device)
    launches: list[Launch] = []
    earlier = ops.record_routes(True)
    try:
        yield launches
    finally:
        launches += map(_parse, ops.record_routes(False)[len(earlier) :].splitlines())


@contextmanager
def forced(device: torch.device | str = "cuda", **settings: int | str) -> Iterator[None]:
    """Plans every thread's calls with these settings. docs/testing.md lists them.

    A setting that is unknown, or a kernel that cannot serve a call, makes that call raise.
    """
    ops = _ops_for(device)
    outer = ops.force_route("")
    ops.force_route(" ".join([outer, *(f"{name}={value}" for name, value in settings.items())]))
    try:
        yield
    finally:
        ops.force_route(outer)
