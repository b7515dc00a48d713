"""The two functions of vLLM's `vllm.model_executor.layers.mamba.ops.causal_conv1d`."""

from typing import Any

import torch
from torch import Tensor

from .. import _core, _draft, _functions
from . import _common

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]

_ArgumentError = _core.checks.ArgumentError


@_common.adapter(x=(2,))
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int | None = 0,
    metadata: Any = None,
    validate_data: bool = False,
) -> Tensor:
    """Convolves the sequences of `x`, (D, T), and returns a new tensor.

    `metadata` and `validate_data` change no result in vLLM, and are ignored.
    """
    _checked_history(weight)
    if cache_indices is None or has_initial_state is None:
        raise _ArgumentError("cache_indices and has_initial_state must be given, got None")
    if pad_slot_id is not None and pad_slot_id >= 0:  # vLLM would skip the sequence of that number.
        raise _ArgumentError(
            f"pad_slot_id must be negative, got {pad_slot_id}: name that slot as null_block_id"
        )
    tensors = _rounded(x, conv_states.dtype)[None], conv_states, weight, bias
    indices = query_start_loc, cache_indices, has_initial_state
    activation = _common.activation_name(activation)
    out = _common.prefill(*tensors, activation, *indices, pad_slot_id=null_block_id)[0]
    return out if out.dtype == x.dtype else out.to(x.dtype)


@_common.adapter(conv_state_indices=(1, 2))
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    validate_data: bool = False,
    out: Tensor | None = None,
    enable_pdl: bool = False,
) -> Tensor:
    """Decodes `x`: (B, D), (B, D, L), or with `query_start_loc` (T, D).

    Without `out` it overwrites an `x` that has the pool's dtype. `max_query_len`,
    `validate_data` and `enable_pdl` are ignored.
    """
    history = _checked_history(weight)
    activation = _common.activation_name(activation)
    slots = conv_state_indices
    if slots is None:
        raise _ArgumentError("conv_state_indices must be given, got None")
    if slots.dim() == 2:  # a block table
        slots = slots.select(1, 0)
    if out is not None and (out.shape != x.shape or out.dtype != x.dtype):
        _core.checks.check_tensor("out", out, x.shape, x, (x.dtype,))
    tokens = _rounded(x, conv_state.dtype)
    if out is None and tokens is x and x.dtype != conv_state.dtype:  # The caller's must survive.
        tokens = x.clone()
    is_widened = tokens.dtype != x.dtype
    result = tokens if out is None else out.float() if is_widened else out

    if num_accepted_tokens is None and query_start_loc is None:
        pool, slots = _common.front(conv_state, history), _common.first(x.shape[0], slots)
        options: Any = {"conv_state_indices": slots, "pad_slot_id": null_block_id, "out": result}
        _functions.causal_conv1d_update(tokens, pool, weight, bias, activation, **options)
    else:
        is_varlen = query_start_loc is not None
        sequences = slots.shape[0] if is_varlen else x.shape[0]
        drafts = _with_three_axes(tokens, is_varlen)
        _draft.engine_draft(
            drafts,
            conv_state,
            weight,
            bias,
            activation,
            cu_seqlens=_common.first(sequences + 1, query_start_loc),
            conv_state_indices=_common.first(sequences, slots),
            num_accepted=_common.first(sequences, num_accepted_tokens),
            pad_slot_id=null_block_id,
            out=drafts if result is tokens else _with_three_axes(result, is_varlen),
        )
    if not is_widened:
        return result
    return result.to(x.dtype) if out is None else out.copy_(result)


def _checked_history(weight: Tensor) -> int:
    """The kernels take any width, but vLLM's tests look for this error."""
    width = weight.shape[-1]
    if not 2 <= width <= 7:
        raise _ArgumentError(f"vLLM's functions take widths 2 to 7, got {width}")
    return width - 1


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """vLLM convolves `x` as the pool would hold it. A float32 pool holds it exactly."""
    if x.dtype == dtype or torch.promote_types(x.dtype, dtype) == dtype:
        return x
    # bfloat16 rounds the largest float16 values up to 65536, which float16 can't hold.
    is_too_narrow = x.dtype == torch.float16 and dtype == torch.bfloat16
    return x.to(dtype).to(torch.float32 if is_too_narrow else x.dtype)


def _with_three_axes(x: Tensor, is_varlen: bool) -> Tensor:
    if is_varlen:
        return x[None].mT
    return x.unsqueeze(2) if x.dim() == 2 else x
