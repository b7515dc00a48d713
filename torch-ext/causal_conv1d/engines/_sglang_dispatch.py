"""SGLang's other update, in `sglang.srt.layers.attention.mamba.causal_conv1d`, on an NVIDIA GPU.

There it has a CUDA kernel, which works in place. On other devices it forwards to the Triton one.
"""

from torch import Tensor

from .. import _functions
from . import _common

__all__ = ["causal_conv1d_update"]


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
