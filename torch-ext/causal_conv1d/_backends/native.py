"""The native backends: a compiled library's ops, with their refusals explained."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.calls import Conv, Update, VarlenStates
from .._core.kinds import KINDS, check
from .._core.slow import warn_float64
from . import libraries, pytorch
from .interface import Backend, PythonBackend

PYTORCH = PythonBackend("pytorch", pytorch)  # It also serves what no library does: float64.
_REFUSALS = RuntimeError, TypeError, ValueError


class NativeBackend(Backend):
    """A native op checks for itself, in far less time, so a good call pays for no Python check."""

    def __init__(self, device: torch.device) -> None:
        """Raises Unavailable if no library serves `device`."""
        namespace, self.name = libraries.namespace_for(device), libraries.name_for(device)
        self._ops = {call: _bare_op(namespace, kind.name) for call, kind in KINDS.items()}
        self.plain_forward = _plain(_bare_op(namespace, "plain_forward"), Conv)
        self.plain_update = _plain(_bare_op(namespace, "plain_update"), Update)
        self.varlen_states = _plain(self._ops[VarlenStates], VarlenStates)

    def serve(self, call: Any) -> list[Tensor]:
        fusion = call.fuse._arguments()
        if fusion is None:
            check(call)
            return []
        try:
            return self._ops[type(call)](*(call[:-1] + fusion))  # `fuse` is the last field.
        except _REFUSALS as error:
            # Without its traceback, which would keep the tensors alive in a cycle.
            refusal = type(error), str(error)
        return _after_refusal(call, *refusal)


def _plain(op: Callable[..., Tensor], kind: type) -> Callable[..., Tensor]:
    def run(*fields: Any) -> Tensor:
        try:
            return op(*fields)
        except _REFUSALS as error:
            refusal = type(error), str(error)
        return _after_refusal(kind(*fields), *refusal)[0]

    return run


def _bare_op(namespace: str, name: str) -> Callable[..., Any]:
    op = getattr(getattr(torch.ops, namespace), name).default
    if not hasattr(op, "library"):  # The op outlives this module, and keeps the registration alive.
        op.library = torch.library.Library(namespace, "IMPL")
        # Skips torch's wrapper for a missing autograd kernel, which costs time on every call.
        op.library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(op, "_op", op)  # The C++ function under the op's two layers of Python.


def _after_refusal(call: Any, error: type[Exception], message: str) -> list[Tensor]:
    """Raises the reason, unless that is float64, which PyTorch's own ops then serve."""
    check(call)
    if any(getattr(field, "dtype", field) is torch.float64 for field in call):
        warn_float64(call.x.device)
        return PYTORCH.serve(call)
    _raise_allocation_error(call.x.device, message)
    raise error(message)


def _raise_allocation_error(device: torch.device, message: str) -> None:
    """Torch's C interface drops the allocator's error, so the same allocations are made again.

    Callers that retry with a smaller batch look for torch's own words. And the cause may be no
    lack of memory at all, but an earlier device-side assert.
    """
    failure = re.search(r"holding (\d+) bytes, could not allocate (\d+) more", message)
    if failure:
        try:
            [torch.empty(int(size), dtype=torch.uint8, device=device) for size in failure.groups()]
        except RuntimeError as error:
            if device.type != "cpu":
                raise
            raise torch.OutOfMemoryError(str(error)) from None  # Torch's is a bare RuntimeError.
    if failure or "out of memory" in message:  # Memory was freed since, or a launch lacked some.
        raise torch.OutOfMemoryError(f"{device.type.upper()} out of memory. {message}")
