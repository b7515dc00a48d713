"""Finds the compiled library for a device.

A hub build has one, which `_ops` has imported. A pip build lists its libraries in `_ops.LIBRARIES`
and imports none, since it may meet any torch and any GPU.
"""

import ctypes
import importlib
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .. import _ops
from .interface import Unavailable

# These run no machine code of another architecture, and theirs runs on no other.
_JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1)}


def name_for(device: torch.device) -> str:
    """What the native backend for `device` is called."""
    return "rocm" if device.type == "cuda" and torch.version.hip else device.type


def architecture_of(device: torch.device) -> str:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return properties.gcnArchName.partition(":")[0]
    return f"{properties.major}.{properties.minor}"


def runs_on(built: str, present: str) -> bool:
    """Whether code for an architecture such as "8.0+PTX", "9.0a" or "gfx942" runs on another."""
    capability = re.fullmatch(r"(\d+)\.(\d+)([af]?)(\+PTX)?", built)
    if capability is None:
        return built.partition(":")[0] == present
    oldest = (int(capability[1]), int(capability[2]))
    device = tuple(int(part) for part in present.split("."))
    if capability[3] == "a":
        return device == oldest
    if capability[4] and not capability[3]:
        return device >= oldest
    if _JETSONS & {oldest, device}:  # CUDA 13 calls 10.1 by the number 11.0.
        return device == oldest or (oldest, device) == ((10, 1), (11, 0))
    return device >= oldest and device[0] == oldest[0]


def _check_architecture(device: torch.device, architectures: Sequence[str], cure: str) -> None:
    if device.type == "cpu" or not architectures:
        return
    present = architecture_of(device)
    if not any(runs_on(built, present) for built in architectures):
        variable = "PYTORCH_ROCM_ARCH" if torch.version.hip else "TORCH_CUDA_ARCH_LIST"
        raise Unavailable(
            f"its {name_for(device)} library was built for {', '.join(architectures)} "
            f"({cure} with {variable}={present})"
        )
    _check_driver(device, architectures)


def _check_driver(device: torch.device, architectures: Sequence[str]) -> None:
    """A build outside Nix links its own CUDA runtime, which may be newer than torch's."""
    needed = getattr(_ops, "NVCC_RELEASE", ())
    if not needed or name_for(device) != "cuda":
        return
    present = architecture_of(device)
    # Machine code runs on every driver of its major release. PTX needs the minor one too.
    if any(runs_on(built.removesuffix("+PTX"), present) for built in architectures):
        needed = needed[0], 0
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    driver = version.value // 1000, version.value % 1000 // 10
    if driver < needed:
        raise Unavailable(
            f"its cuda library needs a driver for CUDA {needed[0]}.{needed[1]} (update this one "
            f"for {driver[0]}.{driver[1]}, or build with an nvcc of that release)"
        )


def _hub_architectures() -> Sequence[str]:
    """A variant's metadata lies beside the package's files, or beside their folder or archive."""
    package = Path(_ops.__file__).parent
    for path in (package / "metadata.json", package.parent / "metadata.json"):
        if path.is_file():
            return json.loads(path.read_bytes()).get("backend", {}).get("archs") or ()
    return ()


def _has_hub_kernels(device: torch.device) -> bool:
    key = torch.DispatchKey.CPU if device.type == "cpu" else torch.DispatchKey.CUDA
    op = getattr(_ops.ops, "forward", None)
    return op is not None and op.default.has_kernel_for_dispatch_key(key)


def _hub_namespace(device: torch.device) -> str:
    if not _has_hub_kernels(device):
        name = name_for(device)
        raise Unavailable(f"the loaded variant has no {name} library (load the {name} variant)")
    _check_architecture(device, _hub_architectures(), cure="build it")
    return _ops.ops.forward.default.namespace


def _pip_namespace(device: torch.device, libraries: dict[str, tuple[str, Sequence[str]]]) -> str:
    name = name_for(device)
    if name not in libraries:
        compiler = {"cpu": "a C++ compiler", "cuda": "nvcc", "rocm": "hipcc"}[name]
        cure = "use WSL for one" if sys.platform == "win32" else f"reinstall it with {compiler}"
        raise Unavailable(f"it was installed with no {name} library ({cure})")
    module, architectures = libraries[name]
    _check_architecture(device, architectures, cure="reinstall it")
    try:
        importlib.import_module(f"..{module}", __package__)
    except ImportError as error:
        raise Unavailable(
            f"its {name} library does not load: {error} (reinstall it beside this torch)"
        ) from error
    return module


def namespace_for(device: torch.device) -> str:
    """Loads the library for `device` and returns its ops' namespace, or raises Unavailable."""
    if device.type not in ("cpu", "cuda"):
        raise Unavailable(f"it has no kernels for {device.type} devices")
    libraries = getattr(_ops, "LIBRARIES", None)
    return _hub_namespace(device) if libraries is None else _pip_namespace(device, libraries)
