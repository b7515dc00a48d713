"""The activations: their names, their codes in the ops, and their formulas."""

import torch
from torch import Tensor

IDENTITY, SILU, RELU = range(3)  # as in activation.h

CODES = {None: IDENTITY, "identity": IDENTITY, "silu": SILU, "swish": SILU, "relu": RELU}


def _silu_gradient(sums: Tensor, dout: Tensor) -> Tensor:
    sigmoid = sums.sigmoid()
    return dout * sigmoid * (1 + sums * (1 - sigmoid))


# Each takes the sums and whether to work in place, which keeps their strides.
VALUES = {SILU: torch.nn.functional.silu, RELU: torch.nn.functional.relu}
# Each takes the sums and `dout`.
GRADIENTS = {SILU: _silu_gradient, RELU: lambda sums, dout: torch.where(sums <= 0, 0.0, dout)}


def activation_code(activation: str | None) -> int:
    try:
        return CODES[activation]
    except (KeyError, TypeError):
        message = f"activation must be one of {list(CODES)}, got {activation!r}"
        raise NotImplementedError(message) from None
