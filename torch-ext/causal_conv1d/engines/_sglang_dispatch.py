"""SGLang's other pair, in `sglang.srt.layers.attention.mamba.causal_conv1d`, on an NVIDIA GPU.

There it has a CUDA kernel, which works in place. On other devices it forwards to the Triton pair.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _core, _functions
from . import _common, sglang


@_common.adapter()
def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    conv_states: Tensor | None = None,
    activation: str | None = "silu",
    pad_slot_id: int = -1,
    **kwargs: Any,
) -> Tensor:
    """Takes (D, T) with offsets, or (B, D, L). It overwrites an `x` whose time stride is 1."""
    if x.stride(-1) != 1 and "seq_lens_cpu" in kwargs:
        arguments: Any = x, weight, bias, conv_states, query_start_loc, kwargs.pop("seq_lens_cpu")
        others = cache_indices, has_initial_state, activation, pad_slot_id
        return sglang.causal_conv1d_fn(*arguments + others, **kwargs)
    activation = _common.activation_name(activation)
    if x.stride(-1) != 1:
        x = x.contiguous()
    offsets, slots = query_start_loc, cache_indices
    if offsets is None:
        _core.checks.check_tensor("x", x, ("batch", "channels", "length"), x, written=True)
        batch, channels, length = x.shape
        offsets = torch.arange(batch + 1, device=x.device) * length
        out = x.transpose(0, 1).reshape(1, channels, batch * length)
    else:
        out = x[None]
    if conv_states is None:
        conv_states, slots = _scratch_pool(x, weight, offsets.shape[0] - 1, slots, pad_slot_id)
        pad_slot_id = -1
    # A prefill can't write over its input: one block's outputs are the next block's history.
    tensors = out.clone(), conv_states, weight, bias
    indices = offsets, slots, has_initial_state
    _common.prefill(*tensors, activation, *indices, pad_slot_id=pad_slot_id, out=out)
    if query_start_loc is None:
        x.copy_(out.view(channels, batch, length).transpose(0, 1))
    return x


@_common.adapter()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    pad_slot_id: int = -1,
) -> Tensor:
    """The package's own update, rings included, in place."""
    activation = _common.activation_name(activation)
    indices = [_common.first(x.shape[0], each) for each in (cache_seqlens, conv_state_indices)]
    return _functions.causal_conv1d_update(
        x, conv_state, weight, bias, activation, *indices, pad_slot_id=pad_slot_id, out=x
    )


def _scratch_pool(
    x: Tensor, weight: Tensor, sequences: int, slots: Tensor | None, pad_slot_id: int
) -> tuple[Tensor, Tensor | None]:
    """Zeros, and the slots renumbered for them, with -1 for padding."""
    pool = x.new_zeros((sequences, weight.shape[0], weight.shape[1] - 1))
    if slots is None:
        return pool, None
    slots = _common.first(sequences, slots)
    return pool, torch.where(slots == pad_slot_id, -1, torch.arange(sequences, device=x.device))
