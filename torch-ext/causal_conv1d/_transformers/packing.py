"""Finds the boundaries of packed sequences among a model's keywords."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .. import _checks
from .._torch.modes import is_known

# Carries the ids that `MarkSequences` derives. Named `seq_idx`, they would reach the recurrence
# too, whose PyTorch version raises on any ids, even those of an unpacked batch.
DERIVED_IDS = "causal_conv1d_seq_idx"

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_MULTIMODAL_ROWS = 4  # text, time, height and width


def boundaries(x: Tensor, keywords: dict[str, Any]) -> tuple[Tensor | None, Tensor | None]:
    """Returns `seq_idx` and `cu_seqlens`, of which at least one is None."""
    if keywords.get("seq_idx") is not None:
        return keywords["seq_idx"], None
    for name in ("cu_seqlens", "cu_seq_lens_q"):
        if keywords.get(name) is not None:
            _checks.check_tensor("x", x, ("batch", "channels", "length"), x)
            _checks.check_offsets(keywords[name], x, name)
            return None, keywords[name]
    return keywords.get(DERIVED_IDS), None


def boundaries_after_cache(
    x: Tensor, keywords: dict[str, Any]
) -> tuple[Tensor | None, Tensor | None]:
    """For an `x` that may start with inputs from a cache. They join the first sequence."""
    seq_idx, offsets = boundaries(x, keywords)
    if offsets is not None:
        return None, nn.functional.pad(offsets[1:] + (x.shape[2] - offsets[-1]), (1, 0))
    if isinstance(seq_idx, Tensor) and seq_idx.dim() == 2:
        cached = x.shape[-1] - seq_idx.shape[1]
        # The function refuses ids that are too many, or none.
        if not (is_known(cached <= 0) or is_known(seq_idx.shape[1] == 0)):
            seq_idx = torch.cat([seq_idx[:, 0, None].expand(-1, cached), seq_idx], 1)
    return seq_idx, None


class MarkSequences:
    """A pre-hook that cuts a batch where transformers' attention does, by its `position_ids`.

    The ids travel as a keyword, which a checkpointed layer keeps for its second run.
    """

    def __init__(self, model: nn.Module, keyword: str) -> None:
        self.parameters = tuple(inspect.signature(type(model).forward).parameters)[1:]
        self.keyword = keyword

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = {**dict(zip(self.parameters, args)), **kwargs}
        positions = given.get("position_ids")
        overriding = ("seq_idx", "attention_mask", *_CACHE_NAMES)
        if positions is None or any(given.get(name) is not None for name in overriding):
            return None
        if positions.dim() == 3 and positions.shape[0] == _MULTIMODAL_ROWS:
            positions = positions[0]
        tokens = given.get("inputs_embeds")
        if tokens is None:
            tokens = given.get(self.parameters[0])
        if positions.dim() != 2 or tokens is None or self._makes_cache(model, given):
            return None
        starts = positions.diff(prepend=positions[:, :1] - 1) != 1
        seq_idx = starts.expand(tokens.shape[0], -1).cumsum(1, dtype=torch.int32)
        return args, {**kwargs, self.keyword: seq_idx}

    def _makes_cache(self, model: Any, given: dict[str, Any]) -> bool:
        is_checkpointed = getattr(model, "gradient_checkpointing", False) and model.training
        if "use_cache" not in self.parameters or (is_checkpointed and torch.is_grad_enabled()):
            return False
        use_cache = given.get("use_cache")
        return getattr(model.config, "use_cache", False) if use_cache is None else use_cache
