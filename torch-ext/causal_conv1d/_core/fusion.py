"""What a fusion supplies. An unfused call has the identity, `UNFUSED`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

# Computes the convolution's output again. Only some gradients need it.
Recompute = Callable[[], Tensor]


class Fusion:
    """A prologue and an epilogue around the convolution, whose output is `y`.

    The whole package uses these members. The underscores only hide them from users.
    """

    _slices = 1  # of `x`, side by side, each with the convolution's channels
    _has_parts = False  # whether the result is a tuple

    def _check(self, x: Tensor, weight: Tensor) -> None:
        """Raises if the channels don't suit it."""

    def _sizes(self, x: Tensor) -> Sequence[int]:
        """The channels of each output."""
        return (x.shape[1] // self._slices,)

    def _prologue(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The convolution's input, and the channels of `x` that skip it to reach the epilogue."""
        return x, x

    def _epilogue(self, skip: Tensor, y: Tensor) -> list[Tensor]:
        return [y]

    # Only a fusion with a native kernel needs the rest. Autograd is off inside an op, so its
    # gradients are written out.

    def _arguments(self) -> tuple[Any, ...] | None:
        """An op's `fusion`, `sizes`, `head_sizes` and `eps`. None if no op has this fusion."""
        return None

    def _dy(self, x: Tensor, y: Recompute, douts: Sequence[Tensor]) -> Tensor:
        return douts[0]

    def _dx(self, x: Tensor, y: Recompute, douts: Sequence[Tensor], dinput: Tensor) -> Tensor:
        """`dinput` is the gradient of the prologue's result."""
        return dinput


class _Identity(Fusion):
    def _arguments(self) -> tuple[Any, ...]:
        return ()  # the op's defaults


UNFUSED = _Identity()
