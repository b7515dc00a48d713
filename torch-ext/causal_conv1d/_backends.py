"""The table of which backend serves which device."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import _checks, _native, _pytorch
from ._native import OPS, Unavailable
from ._warnings import warn_slow


@dataclasses.dataclass(frozen=True)
class Backend:
    """Five ops, with the schemas in torch_binding.cpp.

    Each checks its arguments before it writes. Autograd and version counters are left to callers.
    """

    name: str
    forward: Callable[..., Tensor]
    backward: Callable[..., None]
    update: Callable[..., Tensor]
    prefill: Callable[..., Tensor]
    varlen_states: Callable[..., Tensor]


def _needs_float64(arguments: tuple[Any, ...]) -> bool:
    if not any(getattr(argument, "dtype", None) == torch.float64 for argument in arguments):
        return False
    reason = "an argument is float64 (use float32, float16 or bfloat16)"
    warn_slow(arguments[0].device, "pytorch", reason)
    return True


def _checked_before(op: str, run: Callable[..., Any]) -> Callable[..., Any]:
    check, fallback = getattr(_checks, op), getattr(_pytorch, op)

    def call(*arguments: Any) -> Any:
        check(*arguments)
        return (fallback if run is fallback or _needs_float64(arguments) else run)(*arguments)

    return call


def _checked_on_refusal(op: str, run: Callable[..., Any]) -> Callable[..., Any]:
    """A native op checks for itself, in far less time, so a good call pays for no Python check."""
    check, fallback = getattr(_checks, op), getattr(_pytorch, op)

    def call(*arguments: Any) -> Any:
        try:
            return run(*arguments)
        except (RuntimeError, TypeError, ValueError) as error:
            # Without its traceback, which would keep the tensors alive in a cycle.
            kind, message = type(error), str(error)
        check(*arguments)
        if _needs_float64(arguments):
            return fallback(*arguments)
        raise (torch.OutOfMemoryError if "out of memory" in message else kind)(message)

    return call


def _native_backend(device: torch.device) -> Backend:
    ops = _native.load(device)
    return Backend(_native.name_for(device), *(_checked_on_refusal(op, ops[op]) for op in OPS))


def _python_backend(name: str, module: object) -> Backend:
    return Backend(name, *(_checked_before(op, getattr(module, op)) for op in OPS))


def _triton_backend(device: torch.device) -> Backend:
    try:
        module = importlib.import_module("._triton", __package__)
    except Exception as error:  # A Triton that doesn't suit this torch can raise anything.
        raise Unavailable(f"Triton does not load: {error} (pip install triton)") from error
    module.check_device(device)
    return _python_backend("triton", module)


_PYTORCH = _python_backend("pytorch", _pytorch)
_forced: list[str] = []


def choose(device: torch.device) -> tuple[Backend, list[str]]:
    """Returns the fastest backend that runs on `device`, and why each faster one does not."""
    if _forced:
        if _forced[-1] == "pytorch":
            return _PYTORCH, []
        return (_triton_backend if _forced[-1] == "triton" else _native_backend)(device), []
    reasons: list[str] = []
    for load in (_native_backend, _triton_backend) if device.type == "cuda" else (_native_backend,):
        try:
            return load(device), reasons
        except Unavailable as reason:
            reasons.append(str(reason))
    return _PYTORCH, reasons


class _Table(dict[torch.device, Backend]):
    """Filled on a device's first call, so that importing touches no GPU."""

    def __missing__(self, device: torch.device) -> Backend:
        self[device], reasons = choose(device)
        if reasons:
            warn_slow(device, self[device].name, ", and ".join(reasons))
        return self[device]


BACKENDS = _Table()


def backend_for(device: torch.device | str | int, dtype: torch.dtype = torch.float32) -> str:
    """Tells which backend serves tensors on `device`.

    Returns "cuda", "rocm" or "cpu" for a native library, else "triton" or "pytorch".
    """
    return "pytorch" if dtype == torch.float64 else choose(torch.device(device))[0].name


@contextlib.contextmanager
def forced(name: str) -> Iterator[None]:
    """For tests: every device uses the backend `name`, in every thread."""
    if name not in ("cpu", "cuda", "rocm", "triton", "pytorch"):
        raise ValueError(f"name must be that of a backend, got {name!r}")
    _forced.append(name)
    BACKENDS.clear()
    try:
        yield
    finally:
        _forced.pop()
        BACKENDS.clear()
