"""The two functions of SGLang's `sglang.kernels.ops.mamba.causal_conv1d_triton`."""

from typing import Any

import torch
from torch import Tensor

from .. import _core, _draft, _functions, _fusions
from . import _common

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]

# What the GPU kernel for `Split` takes.
_MOST_FUSED_PARTS = _MOST_FUSED_TAPS = 4
_FUSED_DTYPES = (torch.bfloat16, torch.float16)


@_common.adapter(x=(2,))
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    seq_lens_cpu: list[int] | None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: bool | str | None = "silu",
    pad_slot_id: int = -1,
    validate_data: bool = False,
    block_table: Tensor | None = None,
    output_split_size: int = 0,
    **kwargs: Any,
) -> Tensor:
    """Convolves the sequences of `x`, (D, T), and returns a new tensor.

    With `output_split_size` = P the result is a contiguous (D / P, T, P). `seq_lens_cpu`,
    `validate_data`, `block_table` and other keywords change no result in SGLang, and are ignored.
    """
    activation = _common.activation_name(activation)

    def prefill(x: Tensor, pool: Tensor, weight: Tensor, bias: Any, **options: Any) -> Any:
        indices = query_start_loc, cache_indices, has_initial_state
        return _common.prefill(
            x[None], pool, weight, bias, activation, *indices, pad_slot_id=pad_slot_id, **options
        )

    size = _core.checks.as_integer("output_split_size", output_split_size)
    if size == 0:
        return prefill(x, conv_states, weight, bias)[0]
    channels, tokens = x.shape
    if size < 0 or channels % size != 0:
        raise _core.checks.ArgumentError(
            f"output_split_size must divide the {channels} channels of x, got {size}"
        )
    if torch.compiler.is_compiling():  # A traced `out=` would add kernels that mask the padding.
        return prefill(x, conv_states, weight, bias)[0].unflatten(0, (-1, size)).mT.contiguous()
    out = x.new_empty((channels // size, tokens, size))
    parts = out.mT.unsqueeze(1).unbind()
    fits = len(parts) <= _MOST_FUSED_PARTS and weight.shape[1] <= _MOST_FUSED_TAPS
    if fits and activation == "silu" and x.dtype in _FUSED_DTYPES:
        prefill(x, conv_states, weight, bias, fuse=_fusions.Split([size] * len(parts)), out=parts)
        return out
    # Checked whole, as a part that was refused would leave the earlier parts' states advanced.
    _core.checks.check_tensor("weight", weight, (channels, "width"), x)
    _core.checks.check_tensor("bias", bias, (channels,), x, optional=True)
    _core.checks.check_tensor("conv_states", conv_states, ("slots", channels, "columns"), x)
    # An unfused `Split` would convolve into a temporary, and copy each part from there.
    for index, part in enumerate(parts):
        own = slice(index * size, (index + 1) * size)
        own_bias = None if bias is None else bias[own]
        prefill(x[own], conv_states[:, own], weight[own], own_bias, out=part)
    return out


@_common.adapter()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accept_tokens: Tensor | None = None,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_next_token: Tensor | None = None,
    retrieve_next_sibling: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    pad_slot_id: int = -1,
    metadata: Any = None,
    validate_data: bool = False,
) -> Tensor:
    """Decodes or verifies `x`, (B, D) or (B, D, L), and returns a new tensor.

    `cache_seqlens`, `metadata` and `validate_data` change no result in SGLang, and are ignored.
    """
    activation = _common.activation_name(activation)
    batch, windows = x.shape[0], intermediate_conv_window
    slots = _common.first(batch, conv_state_indices)
    if windows is None and num_accept_tokens is None and retrieve_next_token is None:
        pool = _common.front(conv_state, weight.shape[1] - 1)
        pad = None if pad_slot_id == -1 else pad_slot_id  # None takes less host time.
        return _functions.causal_conv1d_update(
            x, pool, weight, bias, activation, None, slots, pad_slot_id=pad
        )

    indices = {"num_accepted": num_accept_tokens}
    if windows is not None:
        indices["window_indices"] = intermediate_state_indices
    if retrieve_next_token is not None:
        indices |= {"first_child": retrieve_next_token, "next_sibling": retrieve_next_sibling}
        indices["parents_out"] = retrieve_parent_token
    options = {name: _common.first(batch, each) for name, each in indices.items()}
    options |= {"conv_state_indices": slots, "windows": windows, "pad_slot_id": pad_slot_id}
    tokens = x.unsqueeze(2) if x.dim() == 2 else x
    out = _draft.engine_draft(tokens, conv_state, weight, bias, activation, **options)
    return out.squeeze(2) if x.dim() == 2 else out
