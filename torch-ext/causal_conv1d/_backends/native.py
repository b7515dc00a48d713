"""The native backends: a compiled library's ops, with their errors explained."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch

from .. import _checks
from .._arguments import FUSED_OPS, FUSION_OPTION_COUNT, NO_FUSION, OPS, TRIED_OPS
from .._fusions import from_options, split_fused, stand_in
from .._pool_options import checked_call
from .._torch.modes import entry_point
from .._warnings import warn_float64
from . import fake, libraries, pytorch
from .interface import Backend, decline, python_backend


def load(device: torch.device) -> Backend:
    """Raises Unavailable if no library serves `device`."""
    ops = _bare_ops(libraries.namespace_for(device))
    return Backend(libraries.name_for(device), **{op: _explained(op, ops[op]) for op in ops})


def _bare_ops(namespace: str) -> dict[str, Callable[..., Any]]:
    names = *OPS, *FUSED_OPS, *TRIED_OPS.values()
    ops = {op: getattr(getattr(torch.ops, namespace), op).default for op in names}
    # Registrations outlive `sys.modules`, so an earlier import may have made them.
    if not ops["forward"].has_kernel_for_dispatch_key(torch.DispatchKey.Meta):
        library, fakes = torch.library.Library(namespace, "IMPL"), python_backend("fake", fake)
        for op in ops:
            # Skips torch's stand-in for a missing autograd kernel, which costs time on every call.
            library.impl(op, torch.library.fallthrough_kernel, "Autograd")
        for op in OPS:
            library.impl(op, getattr(fakes, op), "Meta")
            # Torch undoes a library's registrations when it is collected, but keeps its kernels.
            getattr(fakes, op).library = library
    return {name: entry_point(op) for name, op in ops.items()}


def _checked(op: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns the arguments, grouped as in `OPS`."""
    if op in TRIED_OPS.values():
        *own, pad_slot, outs = arguments[:-FUSION_OPTION_COUNT]
        options = arguments[-FUSION_OPTION_COUNT:]
        fuse = None if options == NO_FUSION else from_options(*options)
        return (checked_call(op.removeprefix("try_"), own, fuse, pad_slot, outs),)
    if op in FUSED_OPS:
        op = op.removeprefix("fused_")
        fuse, call, *own = split_fused(op, arguments)
        grouped = stand_in(call, fuse), *own
        if op == "backward":  # Only autograd calls it, with arguments that the forward took.
            return grouped
    else:
        grouped = OPS[op](*arguments)
    getattr(_checks, op)(*grouped)
    return grouped


def _explained(op: str, run: Callable[..., Any]) -> Callable[..., Any]:
    """A native op checks for itself, in far less time, so a good call pays for no Python check."""

    def call(*arguments: Any) -> Any:
        try:
            return run(*arguments)
        except (RuntimeError, TypeError, ValueError) as error:
            # Without its traceback, which would keep the tensors alive in a cycle.
            kind, message = type(error), str(error)
        grouped = _checked(op, arguments)
        device = grouped[0].x.device
        if any(getattr(argument, "dtype", None) == torch.float64 for argument in arguments):
            warn_float64(device)
            return getattr(pytorch, op)(*grouped) if op in OPS else decline()
        _raise_allocation_error(device, message)
        raise kind(message)

    return call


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
