"""Finds the compiled library for a device.

A hub build has one, which `_ops` has imported. A pip build lists its libraries in `_ops.LIBRARIES`
and imports none, since it may meet any torch and any GPU.
"""

from __future__ import annotations

import functools
import importlib
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import _fakes, _ops

OPS = ("forward", "backward", "update", "prefill", "varlen_states")

# Torch undoes a library's registrations when it is collected.
_registrations: list[torch.library.Library] = []


class Unavailable(Exception):
    """A backend cannot serve a device. The message gives the reason, and the cure if any."""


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
    is_portable = bool(capability[4]) and not capability[3]
    return device >= oldest and (is_portable or device[0] == oldest[0])


def _hub_namespace(device: torch.device) -> str:
    op = _ops.add_op_namespace_prefix("forward")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if not (hasattr(_ops.ops, "forward") and has_kernel(op, device.type.upper())):
        name = name_for(device)
        raise Unavailable(f"the loaded variant has no {name} library (load the {name} variant)")
    return op.partition("::")[0]


def _pip_namespace(device: torch.device, libraries: dict[str, tuple[str, Sequence[str]]]) -> str:
    name = name_for(device)
    if name not in libraries:
        compiler = {"cpu": "a C++ compiler", "cuda": "nvcc", "rocm": "hipcc"}[name]
        raise Unavailable(f"it was installed with no {name} library (reinstall it with {compiler})")
    module, architectures = libraries[name]
    if name != "cpu":
        present = architecture_of(device)
        if not any(runs_on(built, present) for built in architectures):
            variable = "PYTORCH_ROCM_ARCH" if name == "rocm" else "TORCH_CUDA_ARCH_LIST"
            raise Unavailable(
                f"its {name} library was built for {', '.join(architectures)} "
                f"(reinstall it with {variable}={present})"
            )
    try:
        importlib.import_module(f".{module}", __package__)
    except ImportError as error:
        raise Unavailable(
            f"its {name} library does not load: {error} (reinstall it beside this torch)"
        ) from error
    return module


@functools.cache
def _bare_ops(namespace: str) -> dict[str, Callable[..., Any]]:
    library = torch.library.Library(namespace, "IMPL")
    _registrations.append(library)
    for op in OPS:
        # Skips torch's stand-in for a missing autograd kernel, which costs time on every call.
        library.impl(op, torch.library.fallthrough_kernel, "Autograd")
        library.impl(op, getattr(_fakes, op), "Meta")
    # `_op` is the C++ entry point under two layers of Python.
    return {op: getattr(getattr(torch.ops, namespace), op).default._op for op in OPS}


def load(device: torch.device) -> dict[str, Callable[..., Any]]:
    """Returns the five ops by name, or raises Unavailable."""
    if device.type not in ("cpu", "cuda"):
        raise Unavailable(f"it has no kernels for {device.type} devices")
    libraries = getattr(_ops, "LIBRARIES", None)
    return _bare_ops(
        _hub_namespace(device) if libraries is None else _pip_namespace(device, libraries)
    )
