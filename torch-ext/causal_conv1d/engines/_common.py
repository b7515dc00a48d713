"""The habits that the Triton functions of vLLM and SGLang share."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled

from .. import _functions, _torch

Function = TypeVar("Function", bound=Callable[..., Any])

_ACTIVATIONS = {None: None, False: None, True: "silu", "silu": "silu", "swish": "silu"}


def without_autograd(function: Function) -> Function:
    """As `torch.no_grad()`, but saves its microseconds where the engine has turned autograd off."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not is_grad_enabled():
            return function(*arguments, **keywords)
        with torch.no_grad():
            return function(*arguments, **keywords)

    return cast(Function, call)


def strict_activation(activation: bool | str | None) -> str | None:
    if activation not in _ACTIVATIONS:
        raise NotImplementedError(
            f"activation must be one of {list(_ACTIVATIONS)}, got {activation!r}"
        )
    return _ACTIVATIONS[activation]


def lenient_activation(activation: bool | str | None) -> str | None:
    """The engines' prefills take an unknown activation for none."""
    if activation not in _ACTIVATIONS and not torch.compiler.is_compiling():
        warnings.warn(f"activation={activation!r} is ignored, as the engine does", stacklevel=4)
    return _ACTIVATIONS.get(activation)


def history(pool: Tensor, weight: Tensor) -> Tensor:
    """The engines keep it in a slot's first columns, and an update or a prefill reads the last."""
    columns = weight.shape[1] - 1
    return pool if pool.shape[2] == columns else pool[..., :columns]


def first(count: int, indices: Any) -> Any:
    """The engines' kernels read only a batch's own entries, so callers may pass longer buffers."""
    is_longer = indices is not None and _torch.modes.is_known(indices.shape[0] > count)
    return indices[:count] if is_longer else indices


def prefill(
    x: Tensor,
    pool: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    offsets: Tensor,
    slots: Tensor | None,
    has_initial_state: Tensor | None,
    **options: Any,
) -> Any:
    """`causal_conv1d_prefill` on an engine's pool. No flags mean no history."""
    sequences = offsets.shape[0] - 1
    if has_initial_state is None:  # The first offset is 0, so these flags need no launch to fill.
        has_initial_state = offsets[:1].expand(sequences)
    return _functions.causal_conv1d_prefill(
        x,
        history(pool, weight),
        weight,
        bias,
        activation,
        cu_seqlens=offsets,
        conv_state_indices=first(sequences, slots),
        has_initial_state=first(sequences, has_initial_state),
        **options,
    )
