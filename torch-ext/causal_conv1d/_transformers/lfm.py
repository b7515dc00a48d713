"""The gated block of LFM2 and LFM3 as one fused call."""

from __future__ import annotations

import hashlib
import inspect
from types import FunctionType
from typing import Any

from torch import Tensor

from .._fusions import Gated
from .convolution import causal_conv1d_forward

# The SHA-256 of the source of Lfm2ShortConv.forward and of its masking function in transformers
# 5.27, which LFM3, LFM2-MoE and Liquid Codec share. Add a later version's only if `gated_forward`
# still does all that they do.
_KNOWN_VERSIONS = {"a7cf67502447fa4d36bd8902a9feaafbbef28b58433e2a584a2fbd96f428f12f"}

_GATED = Gated()


def is_gated_forward(function: FunctionType) -> bool:
    mask = function.__globals__.get("apply_mask_to_padding_states")
    if not isinstance(mask, FunctionType):
        return False
    try:
        source = inspect.getsource(function.__code__) + inspect.getsource(mask.__code__)
    except OSError:
        return False
    return hashlib.sha256(source.encode()).hexdigest() in _KNOWN_VERSIONS


def gated_forward(
    self: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask.unsqueeze(2).to(hidden_states.dtype)
    x = self.in_proj(hidden_states).mT
    out = causal_conv1d_forward(self.conv, x, cache, self.layer_idx, fuse=_GATED, **kwargs)
    return self.out_proj(out.mT)
