"""Compares an engine's function with its adapter, as a release may change what an argument means.

The values are small integers, which no dtype rounds. The width is 4 and every draft is whole, since
older releases lack wider filters and have faults of their own on short rows.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _core
from . import _sglang_dispatch, sglang, vllm

_CHANNELS, _SLOTS, _HISTORY, _DRAFTS = 64, 8, 3, 4


def can_run_beside(x: Any) -> bool:
    """Whether the call that got `x` is neither traced nor captured, so that the host may wait."""
    return _core.modes.is_eager(x) and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def check(original: Callable[..., Tensor], adapter: Callable[..., Tensor], like: Tensor) -> None:
    """Raises unless both return and write the same, on the device and in the dtype of `like`."""
    # The last sequence is padding, whose output an engine may leave unset.
    live = (..., slice(-1)) if adapter.__name__ == "causal_conv1d_fn" else slice(-1)
    for sample in _samples(like)[adapter]:
        theirs, ours = copy.deepcopy(sample), copy.deepcopy(sample)
        pairs = {"result": (original(**theirs)[live], adapter(**ours)[live])}
        pairs |= {name: (theirs[name], ours[name]) for name in ours if torch.is_tensor(ours[name])}
        for name, (wanted, got) in pairs.items():
            # The tolerance is for SiLU, and stays below 1.
            if got.shape != wanted.shape or not got.allclose(wanted, rtol=0.02, atol=0.02):
                raise ValueError(f"its {name} differs from ours")


def _samples(like: Tensor) -> dict[Callable[..., Tensor], list[dict[str, Any]]]:
    """Each adapter's calls. They have three sequences, and lay tensors out as the engine does."""
    generator = torch.Generator().manual_seed(0)

    def values(*shape: int) -> Tensor:
        return torch.randint(-2, 3, shape, generator=generator, device="cpu").to(like)

    def indices(*entries: Any) -> Tensor:
        return like.new_tensor(entries, dtype=torch.int32)

    taps = {"weight": values(_CHANNELS, _HISTORY + 1), "bias": values(_CHANNELS)}
    prefill = taps | {"x": values(25, _CHANNELS).T, "query_start_loc": indices(0, 5, 24, 25)}
    prefill["has_initial_state"] = indices(True, False, True).bool()
    decode = taps | {"x": values(3, _CHANNELS), "activation": "silu"}

    pool, slots = values(_SLOTS, _HISTORY + _DRAFTS - 1, _CHANNELS).mT, indices(3, 1, 0)
    vllm_prefill = prefill | {"conv_states": pool, "cache_indices": slots}
    vllm_decode = decode | {"conv_state": pool, "conv_state_indices": slots}
    vllm_drafts = vllm_decode | {"x": values(3 * _DRAFTS, _CHANNELS), "activation": None}
    vllm_drafts |= {"query_start_loc": indices(0, 1, 2, 3) * _DRAFTS, "max_query_len": _DRAFTS}
    vllm_drafts["num_accepted_tokens"] = indices(2, 3, 1)

    pool, slots = values(_SLOTS, _CHANNELS, _HISTORY), indices(3, 0, -1)
    sglang_prefill = prefill | {"conv_states": pool, "cache_indices": slots}
    sglang_decode = decode | {"conv_state": pool, "conv_state_indices": slots}
    sglang_tree = sglang_decode | {
        "x": values(3, _DRAFTS, _CHANNELS).mT,
        "activation": None,
        "intermediate_conv_window": values(_SLOTS, _DRAFTS, _CHANNELS, _HISTORY),
        "intermediate_state_indices": indices(2, 0, 1),
        "retrieve_next_token": indices(1, 2, -1, -1).repeat(3, 1),
        "retrieve_next_sibling": indices(-1, -1, 3, -1).repeat(3, 1),
        "retrieve_parent_token": indices(-1).repeat(3, _DRAFTS),
    }
    return {
        vllm.causal_conv1d_fn: [vllm_prefill],
        vllm.causal_conv1d_update: [vllm_decode, vllm_drafts],
        sglang.causal_conv1d_fn: [sglang_prefill | {"seq_lens_cpu": [5, 19, 1]}],
        sglang.causal_conv1d_update: [sglang_decode, sglang_tree],
        _sglang_dispatch.causal_conv1d_update: [sglang_decode],
    }
