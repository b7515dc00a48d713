"""Stand-ins for the functions that transformers' models call, under the same names."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .. import _functions
from .._fusions import Gated
from .._ops import ops
from . import packing


def _refuse_states(keywords: dict[str, Any]) -> None:
    if keywords.get("initial_states") is not None or keywords.get("return_final_states"):
        raise TypeError(
            "the layer takes neither initial_states nor return_final_states: "
            "call the function causal_conv1d_fn"
        )


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor:
    _refuse_states(kwargs)
    x = hidden_states
    seq_idx, cu_seqlens = packing.boundaries_after_cache(x, kwargs)
    return _functions.causal_conv1d_fn(
        x, weight, bias, seq_idx, activation=activation, cu_seqlens=cu_seqlens, dilation=dilation
    )


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    return _functions.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)


def causal_conv1d_forward(
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    *,
    fuse: Gated | None = None,
    **kwargs: Any,
) -> Any:
    """Takes the cache's state as initial states, where transformers would join it to the input."""
    _refuse_states(kwargs)
    x, weight, bias = hidden_states, conv1d.weight.squeeze(1), conv1d.bias
    dilation = kwargs.get("dilation", 1)
    options = {"activation": activation, "dilation": dilation, "fuse": fuse}
    state = None if cache is None else cache.get_conv_state(layer_idx, state_idx)

    is_decode = x.shape[2] == 1 and not torch.is_grad_enabled()  # An update has no gradient.
    if state is not None and is_decode and not cache.is_recording_past(layer_idx):
        out = _functions.causal_conv1d_update(x, state, weight, bias, **options)
        cache.increase_count(layer_idx, state_idx)
        return out

    history = (weight.shape[1] - 1) * dilation
    seq_idx, cu_seqlens = packing.boundaries(x, kwargs)
    initial_states = None if state is None else _initial_states(state, history, cu_seqlens)
    out = _functions.causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, cu_seqlens=cu_seqlens, **options
    )
    if cache is not None:
        _advance(cache, layer_idx, state_idx, x, history + 1, fuse)
    return out


def _initial_states(state: Tensor, history: int, cu_seqlens: Tensor | None) -> Tensor:
    """A cache that records its past may hold any number of columns."""
    state = state[..., max(state.shape[2] - history, 0) :]
    columns = history - state.shape[2]
    later_sequences = 0 if cu_seqlens is None else cu_seqlens.shape[0] - 2
    if columns or later_sequences:
        state = nn.functional.pad(state, (columns, 0, 0, 0, 0, later_sequences))
    if not torch.is_grad_enabled():
        return state
    # The backward needs these columns, which `_advance` overwrites. A compiler would drop a clone.
    return ops.snapshot.default(state) if torch.compiler.is_dynamo_compiling() else state.clone()


def _advance(
    cache: Any, layer_idx: int, state_idx: int, x: Tensor, columns: int, fuse: Gated | None
) -> None:
    """Leaves the cache as transformers would, but reads only the inputs that it keeps."""
    length, is_recording = x.shape[2], cache.is_recording_past(layer_idx)
    kept = x if is_recording else x[..., -columns:]
    if fuse is not None:
        kept, _ = fuse._prologue(kept)

    state = cache.get_conv_state(layer_idx, state_idx)
    if state is None or is_recording or length < columns:
        cache.update_conv_state(kept, layer_idx, state_idx=state_idx, conv_kernel_size=columns)
        uncounted = length - kept.shape[2]
    else:
        state.copy_(kept)
        uncounted = length
    if state_idx == 0:  # A layer counts its tokens once, however many states it has.
        cache.layers[layer_idx].cumulative_length_linear.add_(uncounted)
