"""The gated block of LFM2 and LFM3 as one fused call."""

import ast
import hashlib
import inspect
import textwrap
import warnings
from typing import Any

from torch import Tensor

from .._fusions import Gated
from .convolution import causal_conv1d_forward

# The `_fingerprint` of Lfm2ShortConv.forward and of its masking function in transformers 5.25 to
# 5.27, which LFM3, LFM2-MoE and Liquid Codec share. Add a later version's only if `_gated_forward`
# still does all that they do.
_KNOWN_VERSIONS = {"0d38aff43f1c9aeb5f4ac58bc25c5a932525fa6f3879d22ad7e873102f320d41"}

_GATED = Gated()


def fused_forward(forward: Any, file: Any) -> Any:
    """What can run in place of an LFM block's `forward`, or None."""
    try:
        is_known = _fingerprint(forward, file.apply_mask_to_padding_states) in _KNOWN_VERSIONS
    except (AttributeError, OSError):  # No such function, or no source.
        is_known = False
    if is_known:
        return file.force_accelerate_hooks("conv")(_gated_forward)
    warnings.warn(
        f"causal_conv1d doesn't know this code of {forward.__qualname__}, so it leaves the gates "
        "unfused, which is slower.",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def _fingerprint(*functions: Any) -> str:
    """Hashes the syntax without docstrings and annotations. `ast.dump` varies with Python."""
    words = []
    for function in functions:
        tree: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        body = tree.body[ast.get_docstring(tree) is not None :]
        words += [each.arg for each in tree.args.args]
        for part in (*tree.decorator_list, *tree.args.defaults, *body):
            for node in ast.walk(part):
                values = [v for _, v in ast.iter_fields(node) if isinstance(v, (str, int, float))]
                words += [type(node).__name__, *values]
    return hashlib.sha256(repr(words).encode()).hexdigest()


def _gated_forward(
    self: Any,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    if attention_mask is not None:
        hidden_states = hidden_states * attention_mask.unsqueeze(2).to(hidden_states.dtype)
    x, cache = self.in_proj(hidden_states).mT, kwargs.pop("past_key_values", cache)
    out = causal_conv1d_forward(self.conv, x, cache, self.layer_idx, fuse=_GATED, **kwargs)
    return self.out_proj(out.mT)
