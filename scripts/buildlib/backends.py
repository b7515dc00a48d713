"""Which toolchain builds each backend, and which backends go into a wheel."""

from __future__ import annotations

import sysconfig
from collections.abc import Sequence

from . import BuildError, MissingToolchain, cuda, installed_torch, rocm
from .toolchain import Toolchain, host_compiler, host_toolchain, listed

GPU_TOOLCHAINS = {"cuda": cuda.cuda_toolchain, "rocm": rocm.rocm_toolchain}
ARCH_VARIABLES = {"cuda": cuda.ARCH_VARIABLES, "rocm": rocm.ARCH_VARIABLES}
BACKENDS = ("cpu", *GPU_TOOLCHAINS)
VARIABLE = "CAUSAL_CONV1D_BACKENDS"


def find_toolchain(backend: str, archs: Sequence[str] = ()) -> Toolchain:
    if backend != "cpu":
        return GPU_TOOLCHAINS[backend](archs)
    if archs:
        raise BuildError("--arch names GPU architectures: add --backend cuda or --backend rocm")
    return host_toolchain()


def named_backends() -> list[str] | None:
    """The user's own choice, if there is one."""
    names = listed((), VARIABLE)
    if names == ["none"]:
        return []
    if not set(names) <= set(BACKENDS):
        raise BuildError(f"{VARIABLE} has {names}: list any of {', '.join(BACKENDS)}, or say none")
    return names or None


def compiles_anything() -> bool:
    if (names := named_backends()) is not None:
        return bool(names)
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        print("No native library: free-threaded Python has no stable ABI")
        return False
    try:
        host_compiler()
    except MissingToolchain as missing:
        print(f"No native library: {missing}")
        return False
    return True


def gpu_candidates() -> list[str]:
    """The GPU backends worth building, best first."""
    names = [name for name in ARCH_VARIABLES if installed_torch.version(name)]
    names += [name for name, variables in ARCH_VARIABLES.items() if listed((), *variables)]
    # On an AMD machine, a CUDA torch is the one that the installer fetched for its headers.
    if installed_torch.version("cuda") and rocm.installed_rocm():
        names.append("rocm")
    return list(dict.fromkeys(names))


def wheel_toolchains() -> list[Toolchain]:
    """An absent toolchain is passed over, unless the user named its backend."""
    if not compiles_anything():
        return []
    if names := named_backends():
        return [find_toolchain(name) for name in names]
    for name in gpu_candidates():
        try:
            return [find_toolchain("cpu"), find_toolchain(name)]
        except MissingToolchain as missing:
            print(f"No {name} library: {missing}")
    return [find_toolchain("cpu")]
