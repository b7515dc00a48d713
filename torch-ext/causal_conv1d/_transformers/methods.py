"""Copies a method of a model, so that it calls this kernel.

Models call the convolution as a global of their file. Replacing that would change every model, and
the hooks of `kernels` need that library and are reset by `train()` and `eval()`.
"""

from __future__ import annotations

import functools
import inspect
import re
from types import CellType, FunctionType
from typing import Any

from torch import nn

from . import convolution, lfm

# Each stand-in, and the parameters that a model's function of that name must start with.
_STAND_INS = {
    "causal_conv1d_forward": "conv1d hidden_states cache layer_idx activation state_idx",
    "causal_conv1d_fn": "hidden_states weight bias activation",
    "causal_conv1d_update": "hidden_states conv_state weight bias activation",
}

# Tells the globals that this build adds to a model's file from those of another loaded build.
_SUFFIX = re.sub(r"\W", "_", f"_of_{__package__}")


def replaceable(method: FunctionType) -> tuple[str, ...]:
    """The names of what `redirected` replaces."""
    wrapped = _wrapped(method)
    if wrapped is not None:
        return replaceable(wrapped)
    names = tuple(
        name
        for name, parameters in _STAND_INS.items()
        if name in method.__code__.co_names
        and _starts_with(method.__globals__.get(name), parameters.split())
    )
    return (method.__qualname__,) if names and lfm.is_gated_forward(method) else names


def redirected(method: FunctionType) -> Any:
    """The copy keeps the method's decorators."""
    wrapped = _wrapped(method)
    if wrapped is not None:
        inner = redirected(wrapped)
        cells = [CellType(inner) if _holds(cell, wrapped) else cell for cell in _cells(method)]
        copy = _copy(method, method.__code__.co_names, cells)
        copy.__wrapped__ = inner
        return copy
    if lfm.is_gated_forward(method):
        return lfm.gated_forward
    aliases = {name: f"_{name}{_SUFFIX}" for name in replaceable(method)}
    method.__globals__.update({aliases[name]: getattr(convolution, name) for name in aliases})
    names = tuple(aliases.get(name, name) for name in method.__code__.co_names)
    return _copy(method, names, _cells(method))


def _starts_with(function: Any, parameters: list[str]) -> bool:
    if isinstance(function, nn.Module):  # `kernels` turns the function into one.
        function = function.forward
    if not callable(function):
        return False
    return list(inspect.signature(function).parameters)[: len(parameters)] == parameters


def _cells(function: FunctionType) -> list[CellType]:
    return list(function.__closure__ or ())


def _holds(cell: CellType, function: FunctionType) -> bool:
    return cell == CellType(function)  # Reading an empty cell would raise.


def _wrapped(function: FunctionType) -> FunctionType | None:
    """The function that a decorator's wrapper calls."""
    inner = getattr(function, "__wrapped__", None)
    if isinstance(inner, FunctionType) and any(_holds(cell, inner) for cell in _cells(function)):
        return inner
    return None


def _copy(function: FunctionType, names: tuple[str, ...], cells: list[CellType]) -> Any:
    """`names` are those by which the copy looks up globals and attributes."""
    code = function.__code__.replace(co_names=names)
    copy = FunctionType(code, function.__globals__, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del copy.__wrapped__  # type: ignore[attr-defined]
    return copy
