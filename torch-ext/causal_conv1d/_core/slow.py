"""Says when a GPU tensor takes a slower way than it could."""

import warnings

import torch

_given: set[str] = set()


def warn_slow(device: torch.device, backend: str, reason: str) -> None:
    """Warns once for each reason."""
    if device.type in ("cpu", "meta") or torch.compiler.is_compiling() or reason in _given:
        return
    _given.add(reason)
    warnings.warn(
        f"causal_conv1d uses its slower {backend} backend on {device}, because {reason}.",
        RuntimeWarning,
        stacklevel=2,
    )


def warn_float64(device: torch.device) -> None:
    warn_slow(device, "pytorch", "an argument is float64 (use float32, float16 or bfloat16)")


def warn_transformed(device: torch.device) -> None:
    reason = "torch.func or forward-mode AD is active (use a batch axis and plain autograd)"
    warn_slow(device, "pytorch", reason)
