"""Argument checks, one function for each op and with that op's arguments.

The native ops check for themselves, so for them these run only to explain a refusal.
"""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from ._modes import address_of, is_freed, is_plain

MAX_WIDTH = 256
MAX_HISTORY = 1024

# The values of the ops' `activation` argument.
IDENTITY, SILU, RELU = range(3)
_ACTIVATIONS = {None: IDENTITY, "identity": IDENTITY, "silu": SILU, "swish": SILU, "relu": RELU}

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
_INDICES = (torch.int32, torch.int64)
_FLAGS = (torch.bool, *_INDICES)


class ArgumentError(ValueError, RuntimeError):
    """A wrong shape, dtype, device or value. The Dao-AILab package's callers catch RuntimeError."""


def activation_code(activation: str | None) -> int:
    try:
        return _ACTIVATIONS[activation]
    except (KeyError, TypeError):
        raise NotImplementedError(
            f"activation must be one of {list(_ACTIVATIONS)}, got {activation!r}"
        ) from None


def _check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int | str],
    x: Tensor,
    dtypes: Sequence[torch.dtype] = _FLOATS,
    *,
    optional: bool = False,
    written: bool = False,
) -> None:
    """A string in `shape` names an axis that may have any size."""
    if tensor is None and optional:
        return
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError(f"{name} must be a dense tensor, got a sparse or nested one")
    if tensor.dim() != len(shape) or any(
        not isinstance(want, str) and want != got for want, got in zip(shape, tensor.shape)
    ):
        wanted = str(tuple(shape)).replace("'", "")
        raise ArgumentError(f"{name} must have shape {wanted}, got {tuple(tensor.shape)}")
    if tensor.device != x.device:
        raise ArgumentError(f"{name} is on {tensor.device} but must be with x on {x.device}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ArgumentError(f"{name} must have dtype {wanted}, got {tensor.dtype}")
    if is_freed(tensor):
        raise ArgumentError(f"{name} must have memory for its elements, got a freed storage")
    if written and any(
        stride == 0 and size > 1 and tensor.numel() > 0
        for size, stride in zip(tensor.shape, tensor.stride())
    ):
        raise ArgumentError(
            f"{name} is written, so its elements must not overlap, got strides {tensor.stride()}"
        )


def _check_integer(name: str, value: int, least: int) -> None:
    if not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if value < least:
        raise ArgumentError(f"{name} must be at least {least}, got {value}")


def _is_matrix(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_nested and value.dim() == 2


def _check_filter(x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int) -> int:
    """Returns the length of the history."""
    if _is_matrix(weight) and weight.shape[0] != x.shape[1]:
        # The fault is as often in x, given as (batch, length, channels).
        raise ArgumentError(
            f"weight must have shape ({x.shape[1]}, width), got {tuple(weight.shape)}: "
            f"x has shape {tuple(x.shape)}, and its channels are axis 1"
        )
    _check_tensor("weight", weight, (x.shape[1], "width"), x)
    _check_tensor("bias", bias, (x.shape[1],), x, optional=True)
    _check_integer("dilation", dilation, least=1)
    width = weight.shape[1]
    if width < 1 or width > MAX_WIDTH:
        raise ArgumentError(f"weight must have a width of 1 to {MAX_WIDTH}, got {width}")
    history = (width - 1) * dilation
    if history > MAX_HISTORY:
        raise ArgumentError(
            f"dilation must keep (width - 1) * dilation at most {MAX_HISTORY}, "
            f"got {dilation} with a weight of width {width}"
        )
    return history


def _has_readable_values(indices: Tensor) -> bool:
    """Reading them from a GPU would need a sync."""
    return is_plain(indices) and indices.is_cpu


def _check_offsets(cu_seqlens: Tensor, x: Tensor, rows: int, tokens: int) -> int:
    """Returns the number of sequences."""
    _check_tensor("cu_seqlens", cu_seqlens, ("sequences + 1",), x, _INDICES)
    if cu_seqlens.shape[0] == 0:
        raise ArgumentError("cu_seqlens must hold at least one offset, got none")
    if rows != 1:
        raise ArgumentError(f"x must have a batch size of 1 with cu_seqlens, got {rows}")
    if _has_readable_values(cu_seqlens):
        decreases = (cu_seqlens[1:] < cu_seqlens[:-1]).any()
        if cu_seqlens[0] != 0 or decreases or int(cu_seqlens[-1]) > tokens:
            raise ArgumentError(
                f"cu_seqlens must start at 0, never decrease and end at {tokens} or before, "
                f"got {cu_seqlens}"
            )
    return cu_seqlens.shape[0] - 1


def _check_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_states: Tensor | None,
    dilation: int,
) -> tuple[int, int, int]:
    """Checks what forward and backward share. Returns the shape of the states."""
    _check_tensor("x", x, ("batch", "channels", "length"), x)
    sequences, channels, length = x.shape
    history = _check_filter(x, weight, bias, dilation)
    _check_tensor("seq_idx", seq_idx, (sequences, length), x, _INDICES, optional=True)
    if cu_seqlens is not None and seq_idx is None:
        sequences = _check_offsets(cu_seqlens, x, x.shape[0], length)
    shape = (sequences, channels, history)
    _check_tensor("initial_states", initial_states, shape, x, optional=True)
    return shape


def _check_pool(
    x: Tensor, conv_state: Tensor, slots: Tensor | None, sequences: int, history: int
) -> None:
    _check_tensor("conv_state", conv_state, ("slots", x.shape[1], "columns"), x, written=True)
    _check_tensor("conv_state_indices", slots, (sequences,), x, _INDICES, optional=True)
    pool_size, _, columns = conv_state.shape
    if columns < history:
        raise ArgumentError(
            f"conv_state must have at least (width - 1) * dilation = {history} columns, "
            f"got {columns}"
        )
    if slots is None:
        if pool_size < sequences:
            raise ArgumentError(
                f"conv_state must have a slot for each of the {sequences} sequences, "
                f"got {pool_size}"
            )
    elif _has_readable_values(slots) and sequences and int(slots.max()) >= pool_size:
        raise ArgumentError(
            f"conv_state_indices must be below the {pool_size} slots of conv_state, "
            f"got {int(slots.max())}"
        )


def forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_states: Tensor | None,
    final_states_out: Tensor | None,
    activation: int,
    dilation: int,
) -> None:
    shape = _check_conv(x, weight, bias, seq_idx, cu_seqlens, initial_states, dilation)
    _check_tensor("final_states_out", final_states_out, shape, x, optional=True, written=True)


def backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_states: Tensor | None,
    dout: Tensor,
    dfinal_states: Tensor | None,
    dx: Tensor | None,
    dweight: Tensor | None,
    dbias: Tensor | None,
    dinitial_states: Tensor | None,
    activation: int,
    dilation: int,
) -> None:
    """Of the four results, only `dx` can come from the caller."""
    shape = _check_conv(x, weight, bias, seq_idx, cu_seqlens, initial_states, dilation)
    _check_tensor("dout", dout, x.shape, x, (x.dtype,))
    _check_tensor("dfinal_states", dfinal_states, shape, x, optional=True)
    _check_tensor("dx", dx, x.shape, x, (x.dtype,), optional=True, written=True)
    # Only the start is compared, as slices of one buffer may interleave and share no element.
    address = 0 if dx is None else address_of(dx)
    if address:
        read = {"x": x, "weight": weight, "bias": bias, "initial_states": initial_states}
        for name, tensor in {**read, "dout": dout, "dfinal_states": dfinal_states}.items():
            if tensor is not None and address_of(tensor) == address:
                raise ArgumentError(
                    f"dx is written, so it must not overlap an input, got the memory of {name}"
                )


def update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache_seqlens: Tensor | None,
    conv_state_indices: Tensor | None,
    activation: int,
    dilation: int,
) -> None:
    axes = ("batch", "channels", "length")
    _check_tensor("x", x, axes[:2] if isinstance(x, Tensor) and x.dim() < 3 else axes, x)
    history = _check_filter(x, weight, bias, dilation)
    _check_pool(x, conv_state, conv_state_indices, x.shape[0], history)
    _check_tensor("cache_seqlens", cache_seqlens, (x.shape[0],), x, _INDICES, optional=True)


def prefill(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor,
    conv_state_indices: Tensor | None,
    has_initial_state: Tensor | None,
    activation: int,
    dilation: int,
) -> None:
    _check_tensor("x", x, ("batch", "channels", "tokens"), x)
    history = _check_filter(x, weight, bias, dilation)
    sequences = _check_offsets(cu_seqlens, x, x.shape[0], x.shape[2])
    _check_pool(x, conv_state, conv_state_indices, sequences, history)
    _check_tensor("has_initial_state", has_initial_state, (sequences,), x, _FLAGS, optional=True)


def varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> None:
    _check_tensor("x", x, ("tokens", "channels"), x)
    _check_offsets(cu_seqlens, x, 1, x.shape[0])
    _check_integer("state_len", state_len, least=0)
