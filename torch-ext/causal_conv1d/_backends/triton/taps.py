"""The filter and the activations, for every kernel."""

# Triton builds a tuple by appending, and takes no annotation on one.
# mypy: disable-error-code="assignment, var-annotated"
from __future__ import annotations

import triton
import triton.language as tl

from ..._core import activations

IDENTITY = tl.constexpr(activations.IDENTITY)
SILU = tl.constexpr(activations.SILU)
RELU = tl.constexpr(activations.RELU)


@triton.jit
def load_filter(
    weight: tl.tensor,
    bias: tl.tensor,
    channel: tl.tensor,
    is_channel: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Returns the taps, oldest first, and the bias. Both tensors are contiguous."""
    taps = ()
    for k in tl.static_range(WIDTH):
        taps += (tl.load(weight + channel * WIDTH + k, is_channel, 0.0).to(tl.float32),)
    if bias is None:
        offset = tl.zeros(channel.shape, tl.float32)
    else:
        offset = tl.load(bias + channel, is_channel, 0.0).to(tl.float32)
    return taps, offset


@triton.jit
def _sigmoid(value: tl.tensor) -> tl.tensor:
    """Squaring an inverse root takes fewer instructions than Triton's division."""
    root = tl.rsqrt(1.0 + tl.exp2(value * -1.4426950408889634))
    return root * root


@triton.jit
def activate(total: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == SILU:
        total *= _sigmoid(total)
    elif ACTIVATION == RELU:
        total = tl.where(total <= 0.0, 0.0, total)  # keeps a NaN
    else:
        tl.static_assert(ACTIVATION == IDENTITY, "the activation has no Triton code")
    return total


@triton.jit
def activation_gradient(total: tl.tensor, dout: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == SILU:
        sigmoid = _sigmoid(total)
        dout *= sigmoid * (1.0 + total * (1.0 - sigmoid))
    elif ACTIVATION == RELU:
        dout = tl.where(total <= 0.0, 0.0, dout)
    else:
        tl.static_assert(ACTIVATION == IDENTITY, "the activation has no Triton gradient")
    return dout
