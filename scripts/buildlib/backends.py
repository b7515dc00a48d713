"""Which toolchain builds each backend."""

from __future__ import annotations

from collections.abc import Sequence

from . import BuildError
from .cuda import cuda_toolchain
from .rocm import rocm_toolchain
from .toolchain import Toolchain, host_toolchain

GPU_TOOLCHAINS = {"cuda": cuda_toolchain, "rocm": rocm_toolchain}
BACKENDS = ("cpu", *GPU_TOOLCHAINS)


def find_toolchain(backend: str, archs: Sequence[str] = ()) -> Toolchain:
    if backend != "cpu":
        return GPU_TOOLCHAINS[backend](archs)
    if archs:
        raise BuildError("--arch names GPU architectures: add --backend cuda or --backend rocm")
    return host_toolchain()
