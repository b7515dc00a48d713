"""The calls that the plug-in leaves to an engine, where its own kernel may be the faster."""

import os
from typing import Any

import torch

from . import sglang, vllm


def _vllm_update(call: dict[str, Any]) -> bool:
    pool = call["conv_state"]
    # A channel-first slot with room for drafts would move an element at a time.
    is_scattered = pool.stride(1) not in (1, call["weight"].shape[1] - 1)
    if call.get("num_accepted_tokens") is None and call.get("query_start_loc") is None:
        return is_scattered
    return is_scattered or pool.dtype == torch.float32 or pool.dtype != call["x"].dtype


def _sglang_prefill(call: dict[str, Any]) -> bool:
    """Whether SGLang may choose AMD's own kernel, from AITER."""
    return (
        torch.version.hip is not None
        and os.environ.get("SGLANG_USE_AITER", "").lower() in ("1", "on", "true", "y", "yes")
        and torch.cuda.get_device_properties(call["x"].device).gcnArchName.startswith("gfx95")
    )


def _sglang_update(call: dict[str, Any]) -> bool:
    is_tree = call.get("retrieve_next_token") is not None
    drafts = call.get("intermediate_conv_window"), call.get("num_accept_tokens")
    is_chain = not is_tree and any(each is not None for each in drafts)
    dtype = call["conv_state"].dtype
    return is_chain or dtype != call["x"].dtype or (is_tree and dtype == torch.float32)


# By adapter. Each takes a call's arguments by name.
RULES = {
    vllm.causal_conv1d_update: _vllm_update,
    sglang.causal_conv1d_fn: _sglang_prefill,
    sglang.causal_conv1d_update: _sglang_update,
}
