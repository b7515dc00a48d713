"""The habits that the Triton functions of vLLM and SGLang share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled

from .. import _core, _functions

Function = TypeVar("Function", bound=Callable[..., Any])

_is_known = _core.modes.is_known

# The numbers of axes that each tensor may have, by the engines' names.
_RANKS: dict[str, tuple[int, ...]] = {
    name: ranks
    for ranks, names in (
        ((1,), "bias query_start_loc cache_indices cache_seqlens conv_state_indices"),
        ((1,), "num_accept_tokens num_accepted_tokens intermediate_state_indices"),
        ((1,), "has_initial_state"),
        ((2,), "weight retrieve_next_token retrieve_next_sibling retrieve_parent_token"),
        ((2, 3), "x out"),
        ((3,), "conv_state conv_states"),
        ((4,), "intermediate_conv_window"),
    )
    for name in names.split()
}


def adapter(**own_ranks: tuple[int, ...]) -> Callable[[Function], Function]:
    """Turns autograd off, and gives the API's error for an argument of the wrong type or rank.

    To save host time, autograd is left alone if it is off, and only a failed call is checked.
    """

    def decorate(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        names, ranks = tuple(parameters), _RANKS | own_ranks
        optional = ("bias", *(name for name in names if parameters[name].default is None))

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                if not is_grad_enabled():
                    return function(*arguments, **keywords)
                with torch.no_grad():
                    return function(*arguments, **keywords)
            except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
                for name, value in (*zip(names, arguments), *keywords.items()):
                    if name in ranks and not (value is None and name in optional):
                        _check_rank(name, value, ranks[name])
                raise

        return cast(Function, call)

    return decorate


def _check_rank(name: str, value: Any, ranks: tuple[int, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}") from None
    if value.dim() not in ranks:
        wanted = " or ".join(f"{rank}-D" for rank in ranks)
        raise _core.checks.ArgumentError(f"{name} must be {wanted}, got {value.dim()}-D") from None


def activation_name(activation: bool | str | None) -> str | None:
    if activation not in ("silu", None, "swish", True, False):
        raise NotImplementedError(
            f"activation must be None, a bool, 'silu' or 'swish', got {activation!r}"
        )
    return "silu" if activation else None


def front(pool: Tensor, history: int) -> Tensor:
    """The engines use a slot's first columns, and an update or a prefill reads the last."""
    return pool if pool.shape[2] == history else pool[..., :history]


def first(count: int, indices: Any) -> Any:
    """The engines' kernels read only a batch's own entries, so callers may pass longer buffers."""
    is_longer = indices is not None and _is_known(indices.shape[0] > count)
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
    options |= {"cu_seqlens": offsets, "conv_state_indices": first(sequences, slots)}
    options["has_initial_state"] = first(sequences, has_initial_state)
    pool = front(pool, weight.shape[1] - 1)
    return _functions.causal_conv1d_prefill(x, pool, weight, bias, activation, **options)
