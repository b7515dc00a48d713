"""The table of which backend serves which device."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator
from typing import Literal

import torch

from .._core.slow import warn_slow
from . import native
from .interface import Backend, PythonBackend, Unavailable

FAKE = PythonBackend("fake", None)  # For tensors that hold no values: it only allocates.

_forced: list[str] = []
# Loading a backend registers kernels and may warn, which threads must not do twice.
_loading = threading.RLock()


def _load_triton(device: torch.device) -> Backend:
    try:
        module = importlib.import_module(".triton", __package__)
    except Exception as error:  # A Triton that doesn't suit this torch can raise anything.
        package = "triton-windows" if sys.platform == "win32" else "triton"
        raise Unavailable(f"Triton does not load: {error} (pip install {package})") from error
    module.check_device(device)
    return PythonBackend("triton", module)


def choose(device: torch.device) -> tuple[Backend, list[str]]:
    """Returns the fastest backend that runs on `device`, and why each faster one does not."""
    with _loading:
        if _forced:
            return _load_triton(device) if _forced[-1] == "triton" else native.PYTORCH, []
        reasons: list[str] = []
        for load in (native.NativeBackend, _load_triton)[: 2 if device.type == "cuda" else 1]:
            try:
                return load(device), reasons
            except Unavailable as reason:
                reasons.append(str(reason))
        return native.PYTORCH, reasons


class _Table(dict[torch.device, Backend]):
    """Filled on a device's first call, so that importing touches no GPU."""

    def __missing__(self, device: torch.device) -> Backend:
        with _loading:
            self[device], reasons = choose(device)
            if reasons:
                warn_slow(device, self[device].name, ", and ".join(reasons))
            return self[device]


BACKENDS = _Table()


def is_native(device: torch.device) -> bool:
    return device.type in ("cpu", "cuda") and isinstance(BACKENDS[device], native.NativeBackend)


is_native._dynamo_marked_constant = True  # type: ignore[attr-defined]


def backend_for(device: torch.device | str | int, dtype: torch.dtype = torch.float32) -> str:
    """Tells which backend serves tensors on `device`.

    Returns "cuda", "rocm" or "cpu" for a native library, else "triton" or "pytorch".
    """
    return "pytorch" if dtype == torch.float64 else choose(torch.device(device))[0].name


@contextlib.contextmanager
def forced(name: Literal["triton", "pytorch"]) -> Iterator[None]:
    """For tests: every device uses that slower backend, in every thread."""
    _forced.append(name)
    BACKENDS.clear()
    try:
        yield
    finally:
        _forced.pop()
        BACKENDS.clear()
