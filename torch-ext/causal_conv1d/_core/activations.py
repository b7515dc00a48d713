"""The activations' names, and their codes in the ops. activation.h has the same codes."""

from __future__ import annotations

IDENTITY, SILU, RELU = range(3)

_CODES = {None: IDENTITY, "identity": IDENTITY, "silu": SILU, "swish": SILU, "relu": RELU}


def activation_code(activation: str | None) -> int:
    try:
        return _CODES[activation]
    except (KeyError, TypeError):
        raise NotImplementedError(
            f"activation must be one of {list(_CODES)}, got {activation!r}"
        ) from None
