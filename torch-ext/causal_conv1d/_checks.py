"""Argument checks, one function for each op of a backend.

The native ops check for themselves, so for them these run only to explain a refusal. While a call
is traced, a condition on an unbacked size passes: the op checks it again at run time.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._arguments import IDENTITY, RELU, SILU, Conv, Draft, PoolCall, Prefill, Update, VarlenStates
from ._torch.modes import address_of, as_index, is_eager, is_freed, is_known, is_tracing_onnx

MAX_WIDTH = 256
MAX_HISTORY = 1024
MAX_DRAFT_SIZE = 2**24
MAX_INT64 = 2**63 - 1

_ACTIVATIONS = {None: IDENTITY, "identity": IDENTITY, "silu": SILU, "swish": SILU, "relu": RELU}

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDICES = (torch.int32, torch.int64)
_FLAGS = (torch.bool, *INDICES)


class ArgumentError(ValueError, RuntimeError):
    """A wrong shape, dtype, device or value. The Dao-AILab package's callers catch RuntimeError."""


def activation_code(activation: str | None) -> int:
    try:
        return _ACTIVATIONS[activation]
    except (KeyError, TypeError):
        raise NotImplementedError(
            f"activation must be one of {list(_ACTIVATIONS)}, got {activation!r}"
        ) from None


def as_integer(name: str, value: Any) -> int:
    """Takes what Python takes as an index. A NumPy integer would overflow in its own type."""
    if isinstance(value, (int, torch.SymInt)):
        return value + 0  # type: ignore[return-value]  # Turns a bool into an int.
    try:
        return as_index(value)
    except TypeError:
        kind = getattr(value, "dtype", type(value).__name__)
        shape = f" of shape {tuple(value.shape)}" if getattr(value, "ndim", 0) else ""
        raise TypeError(f"{name} must be an integer, got {kind}{shape}") from None


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    for want, got in zip(shape, sizes):
        if not isinstance(want, str) and is_known(want != got):
            return False
    return len(sizes) == len(shape)


def check_tensor(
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
    if not _fits(tensor.shape, shape):
        wanted = str(tuple(shape)).replace("'", "")
        raise ArgumentError(f"{name} must have shape {wanted}, got {tuple(tensor.shape)}")
    if tensor.device != x.device:
        raise ArgumentError(f"{name} is on {tensor.device} but must be with x on {x.device}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise ArgumentError(f"{name} must have dtype {wanted}, got {tensor.dtype}")
    if is_freed(tensor):
        raise ArgumentError(f"{name} must have memory for its elements, got a freed storage")
    if written and is_tracing_onnx() and tensor._base is not None:
        raise ArgumentError(
            f"{name} must not be a slice or another view, as torch.onnx.export(dynamo=False) "
            "loses a write to one. Pass a clone, or export with dynamo=True."
        )
    if written and any(
        is_known(stride == 0) and is_known(size > 1) and is_known(tensor.numel() > 0)
        for size, stride in zip(tensor.shape, tensor.stride())
    ):
        raise ArgumentError(
            f"{name} is written, so its elements must not overlap, got strides {tensor.stride()}"
        )


def _check_weight(x: Tensor, weight: Tensor) -> None:
    """Explains the two common mistakes."""
    channels = x.shape[1]
    if isinstance(weight, Tensor) and not weight.is_nested:
        sizes, hint = weight.shape, None
        if len(sizes) == 3 and is_known(sizes[1] == 1):
            hint = "for an nn.Conv1d, pass weight.squeeze(1)"
        elif len(sizes) == 2 and is_known(sizes[0] != channels):
            hint = f"x has shape {tuple(x.shape)}, and its channels are axis 1"
        if hint:
            raise ArgumentError(
                f"weight must have shape ({channels}, width), got {tuple(sizes)}: {hint}"
            )
    check_tensor("weight", weight, (channels, "width"), x)


def _check_filter(call: Conv | PoolCall) -> int:
    """Returns the length of the history."""
    x, dilation = call.x, call.dilation
    _check_weight(x, call.weight)
    check_tensor("bias", call.bias, (x.shape[1],), x, optional=True)
    if is_known(dilation < 1):
        raise ArgumentError(f"dilation must be at least 1, got {dilation}")
    width = call.weight.shape[1]
    if is_known(width < 1) or is_known(width > MAX_WIDTH):
        raise ArgumentError(f"weight must have a width of 1 to {MAX_WIDTH}, got {width}")
    history = (width - 1) * dilation
    if is_known(history > MAX_HISTORY):
        raise ArgumentError(
            f"dilation must keep (width - 1) * dilation at most {MAX_HISTORY}, "
            f"got {dilation} with a weight of width {width}"
        )
    if is_known(dilation > MAX_INT64):
        raise ArgumentError(f"dilation must fit in 64 bits, got {dilation}")
    return history


def _has_readable_values(indices: Tensor) -> bool:
    """Reading them from a GPU would need a sync."""
    return is_eager(indices) and indices.is_cpu


def check_offsets(offsets: Tensor, x: Tensor, name: str = "cu_seqlens") -> int:
    """`x` is (1, channels, tokens) or (tokens, channels). Returns the number of sequences."""
    check_tensor(name, offsets, ("sequences + 1",), x, INDICES)
    if is_known(offsets.shape[0] == 0):
        raise ArgumentError(f"{name} must hold at least one offset, got none")
    batch_size, tokens = (x.shape[0], x.shape[2]) if x.dim() == 3 else (1, x.shape[0])
    if is_known(batch_size != 1):
        raise ArgumentError(f"x must have a batch size of 1 with {name}, got {batch_size}")
    if _has_readable_values(offsets):
        decreases = (offsets[1:] < offsets[:-1]).any()
        if offsets[0] != 0 or decreases or int(offsets[-1]) > tokens:
            raise ArgumentError(
                f"{name} must start at 0, never decrease and end at {tokens} or before, "
                f"got {offsets}"
            )
    return offsets.shape[0] - 1


def check_flat_offsets(name: str, offsets: Tensor, x: Tensor, may_pad: bool = False) -> None:
    """transformers' offsets count through all the rows of `x`. A GPU asserts on their values."""
    check_tensor("x", x, ("batch", "channels", "length"), x)
    check_tensor(name, offsets, ("sequences + 1",), x, INDICES)
    if is_known(offsets.shape[0] == 0):
        raise ArgumentError(f"{name} must hold at least one offset, got none")
    padding = x.shape[0] * x.shape[2] - offsets[-1]
    is_ordered = (offsets[0] == 0) & (offsets[1:] >= offsets[:-1]).all()
    is_right = is_ordered & (padding >= 0 if may_pad else padding == 0)
    rule = f"{name} must start at 0, never decrease and end at the number of tokens"
    if _has_readable_values(offsets) and not is_right:
        raise ArgumentError(f"{rule}, {x.shape[0] * x.shape[2]}, got {offsets}")
    torch._assert_async(is_right, rule)


def check_conv(conv: Conv) -> tuple[int, int, int]:
    """Returns the shape of the states."""
    x = conv.x
    check_tensor("x", x, ("batch", "channels", "length"), x)
    sequences, channels, length = x.shape
    history = _check_filter(conv)
    check_tensor("seq_idx", conv.seq_idx, (sequences, length), x, INDICES, optional=True)
    if conv.cu_seqlens is not None and conv.seq_idx is None:
        sequences = check_offsets(conv.cu_seqlens, x)
    shape = (sequences, channels, history)
    check_tensor("initial_states", conv.initial_states, shape, x, optional=True)
    return shape


def check_own_slots(call: PoolCall, sequences: int) -> None:
    """For a call in which sequence i has slot i."""
    check_tensor("conv_state", call.conv_state, ("slots", "channels", "columns"), call.x)
    if is_known(call.conv_state.shape[0] < sequences):
        raise ArgumentError(
            f"conv_state must have a slot for each of the {sequences} sequences, "
            f"got {call.conv_state.shape[0]}"
        )


def _check_pool(call: PoolCall, sequences: int, history: int) -> None:
    x, slots = call.x, call.conv_state_indices
    check_tensor("conv_state", call.conv_state, ("slots", x.shape[1], "columns"), x, written=True)
    check_tensor("conv_state_indices", slots, (sequences,), x, INDICES, optional=True)
    pool_size, _, columns = call.conv_state.shape
    if is_known(columns < history):
        raise ArgumentError(
            f"conv_state must have at least (width - 1) * dilation = {history} columns, "
            f"got {columns}"
        )
    if slots is None:
        check_own_slots(call, sequences)
    elif _has_readable_values(slots) and sequences and int(slots.max()) >= pool_size:
        raise ArgumentError(
            f"conv_state_indices must be below the {pool_size} slots of conv_state, "
            f"got {int(slots.max())}"
        )


def forward(conv: Conv, final_states_out: Tensor | None = None) -> None:
    shape = check_conv(conv)
    check_tensor("final_states_out", final_states_out, shape, conv.x, optional=True, written=True)


def backward(
    conv: Conv, dout: Tensor, dfinal_states: Tensor | None, dx: Tensor | None, *_: object
) -> None:
    """Of the four results, only `dx` can come from the caller."""
    x, shape = conv.x, check_conv(conv)
    check_tensor("dout", dout, x.shape, x, (x.dtype,))
    check_tensor("dfinal_states", dfinal_states, shape, x, optional=True)
    check_tensor("dx", dx, x.shape, x, (x.dtype,), optional=True, written=True)
    # Only the start is compared, as slices of one buffer may interleave and share no element.
    address = 0 if dx is None else address_of(dx)
    if address:
        read = (
            *zip(Conv._fields, conv.tensors()),
            ("dout", dout),
            ("dfinal_states", dfinal_states),
        )
        for name, tensor in read:
            if tensor is not None and address_of(tensor) == address:
                raise ArgumentError(
                    f"dx is written, so it must not overlap an input, got the memory of {name}"
                )


def update(call: Update) -> None:
    x, axes = call.x, ("batch", "channels", "length")
    check_tensor("x", x, axes[:2] if isinstance(x, Tensor) and x.dim() < 3 else axes, x)
    _check_pool(call, x.shape[0], _check_filter(call))
    check_tensor("cache_seqlens", call.cache_seqlens, (x.shape[0],), x, INDICES, optional=True)


def prefill(call: Prefill) -> None:
    x = call.x
    check_tensor("x", x, ("batch", "channels", "tokens"), x)
    history = _check_filter(call)
    sequences = check_offsets(call.cu_seqlens, x)
    _check_pool(call, sequences, history)
    flags = call.has_initial_state
    check_tensor("has_initial_state", flags, (sequences,), x, _FLAGS, optional=True)


def draft(call: Draft) -> None:
    x, axes = call.x, ("batch", "channels", "length")
    check_tensor("x", x, axes, x)
    history = _check_filter(call)
    sequences = x.shape[0] if call.cu_seqlens is None else check_offsets(call.cu_seqlens, x)
    for unit, count in (("tokens", x.shape[2]), ("sequences", sequences)):
        if is_known(count > MAX_DRAFT_SIZE):
            raise ArgumentError(f"x must have at most {MAX_DRAFT_SIZE} {unit}, got {count}")
    _check_pool(call, sequences, history)
    columns = call.conv_state.shape[2]
    if not call.history_at_front and is_known(columns > MAX_DRAFT_SIZE):
        raise ArgumentError(f"conv_state must have at most {MAX_DRAFT_SIZE} columns, got {columns}")
    check_tensor(_count_name(call), call.counts, (sequences,), x, INDICES, optional=True)
    check_tensor("window_indices", call.window_indices, (sequences,), x, INDICES, optional=True)
    tokens = x.shape[0], x.shape[2]
    check_tensor("parents", call.parents, tokens, x, INDICES, optional=True)
    if any(link is not None for link in (call.first_child, call.next_sibling, call.parents_out)):
        check_tensor("first_child", call.first_child, tokens, x, INDICES)
        check_tensor("next_sibling", call.next_sibling, tokens, x, INDICES)
        check_tensor("parents_out", call.parents_out, tokens, x, INDICES, written=True)
        if call.parents is not None or call.cu_seqlens is not None:
            raise ArgumentError("first_child must come without parents and cu_seqlens")
    _check_windows(call, sequences, history)
    if call.cu_seqlens is None:
        _check_room(call, x.shape[2], history)
    if _has_readable_values(x) and x.shape[2] > 0:
        _check_draft_values(call, sequences, history)


def _count_name(call: Draft) -> str:
    return "num_accepted" if call.history_at_front else "num_rejected"


def _check_windows(call: Draft, sequences: int, history: int) -> None:
    x, windows = call.x, call.windows
    if windows is None:
        if call.window_indices is not None:
            raise ArgumentError("windows must be given with window_indices, got None")
        return
    check_tensor("windows", windows, ("rows", "steps", x.shape[1], history), x, written=True)
    rows, steps = windows.shape[:2]
    if call.window_indices is None and is_known(rows < sequences):
        raise ArgumentError(
            f"windows must have a row for each of the {sequences} sequences, got {rows}"
        )
    is_tree = call.parents is not None or call.first_child is not None
    overlaps = is_known(windows.stride(1) == windows.stride(3)) and is_known(windows.numel() > 0)
    if is_tree and overlaps and is_known(steps > 1) and is_known(history > 1):
        raise ArgumentError(
            f"windows must not overlap each other for a tree, got strides {windows.stride()}"
        )


def _check_room(call: Draft, tokens: int, history: int) -> None:
    """`tokens` are those of the longest sequence."""
    columns = call.conv_state.shape[2]
    keeps_every_token = call.history_at_front and call.counts is not None
    if keeps_every_token and is_known(columns < history + tokens - 1):
        raise ArgumentError(
            f"conv_state must have at least {history + tokens - 1} columns for {tokens} tokens "
            f"with num_accepted, got {columns}"
        )
    if call.windows is not None and is_known(call.windows.shape[1] < tokens):
        raise ArgumentError(
            f"windows must have a step for each of {tokens} tokens, got {call.windows.shape[1]}"
        )


def _check_draft_values(call: Draft, sequences: int, history: int) -> None:
    """Skips padding and empty sequences, whose entries engines leave unset."""
    length, slots = call.x.shape[2], call.conv_state_indices
    offsets = torch.arange(sequences + 1) * length if call.cu_seqlens is None else call.cu_seqlens
    for index, (begin, end) in enumerate(itertools.pairwise(offsets.tolist())):
        if begin == end or (slots is not None and slots[index] < 0):
            continue
        _check_room(call, end - begin, history)
        least = 1 if call.history_at_front else 0
        most = least + call.conv_state.shape[2] - history
        if call.counts is not None and not least <= int(call.counts[index]) <= most:
            _refuse(f"{_count_name(call)} must be {least} to {most}", call.counts, index)
        if call.windows is not None and call.window_indices is not None:
            rows = call.windows.shape[0]
            if int(call.window_indices[index]) >= rows:
                need = f"window_indices must be below the {rows} rows of windows"
                _refuse(need, call.window_indices, index)
        if call.parents is not None:
            parents = call.parents.flatten()
            for step, parent in enumerate(parents[begin + 1 : end].tolist(), 1):
                if not 0 <= parent < step:
                    need = f"parents must name an earlier token of the sequence, 0 to {step - 1}"
                    _refuse(need, parents, begin + step)


def _refuse(need: str, values: Tensor, index: int) -> NoReturn:
    raise ArgumentError(f"{need}, got {int(values[index])} at index {index}")


def varlen_states(call: VarlenStates) -> None:
    check_tensor("x", call.x, ("tokens", "channels"), call.x)
    check_offsets(call.cu_seqlens, call.x)
    if is_known(call.state_len < 0):
        raise ArgumentError(f"state_len must be at least 0, got {call.state_len}")
    if is_known(call.state_len > MAX_INT64):
        raise ArgumentError(f"state_len must fit in 64 bits, got {call.state_len}")
