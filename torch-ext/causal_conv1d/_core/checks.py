"""Argument checks, one function for each kind of call.

The native ops check for themselves, so for them these run only to explain a refusal. While a call
is traced, a condition on an unbacked size passes: the op checks it again at run time.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .calls import Backward, Conv, Draft, PoolCall, Prefill, Update, VarlenStates
from .modes import as_index, is_eager, is_freed, is_known, is_tracing_onnx
from .overlap import is_same, overlaps, overlaps_itself

MAX_WIDTH = 256
MAX_HISTORY = 1024
MAX_DRAFT_SIZE = 2**24
MAX_INT64 = 2**63 - 1

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INDICES = (torch.int32, torch.int64)
_FLAGS = (torch.bool, *INDICES)
_INTEGERS = (int, torch.SymInt)
_ORDER = "must start at 0, never decrease and end at"
_AXES = ("batch", "channels", "length")


class ArgumentError(ValueError, RuntimeError):
    """A wrong shape, dtype, device or value. The Dao-AILab package's callers catch RuntimeError."""


def as_integer(name: str, value: Any) -> int:
    """Takes what Python takes as an index. A NumPy integer would overflow in its own type."""
    if isinstance(value, _INTEGERS):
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


def check_range(name: str, value: Any, least: int, most: int = MAX_INT64) -> int:
    """Returns it as an integer."""
    value = as_integer(name, value)
    if type(value) is int and not -MAX_INT64 - 1 <= value <= MAX_INT64:
        raise ArgumentError(f"{name} must fit in 64 bits, got {value}")
    if is_known(value < least) or (most != MAX_INT64 and is_known(value > most)):
        wanted = f"at least {least}" if most == MAX_INT64 else f"{least} to {most}"
        raise ArgumentError(f"{name} must be {wanted}, got {value}")
    return value


def _check_count(name: str, unit: str, count: int, least: int = 0, most: int = MAX_INT64) -> None:
    if is_known(count < least):
        raise ArgumentError(f"{name} must have at least {least} {unit}, got {count}")
    if most != MAX_INT64 and is_known(count > most):
        raise ArgumentError(f"{name} must have at most {most} {unit}, got {count}")


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int | str],
    x: Tensor,
    dtypes: Sequence[torch.dtype] = _FLOATS,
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
    if written and overlaps_itself(tensor):
        raise ArgumentError(f"{name} must not overlap itself, got strides {tensor.stride()}")


def _check_weight(x: Tensor, weight: Tensor, channels: int) -> None:
    """Explains the two common mistakes."""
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


def _check_filter(call: Conv | Backward | PoolCall, axes: Sequence[str] = _AXES) -> int:
    """Checks `x` too. Returns the length of the history."""
    x, dilation = call.x, call.dilation
    check_tensor("x", x, axes, x)
    call.fuse._check(x, call.weight)
    _check_weight(x, call.weight, x.shape[1] // call.fuse._slices)
    check_tensor("bias", call.bias, call.weight.shape[:1], x, optional=True)
    width = call.weight.shape[1]
    if is_known(width < 1) or is_known(width > MAX_WIDTH):
        raise ArgumentError(f"weight must have a width of 1 to {MAX_WIDTH}, got {width}")
    history = (width - 1) * dilation
    if is_known(history > MAX_HISTORY):
        raise ArgumentError(
            f"dilation must keep (width - 1) * dilation at most {MAX_HISTORY}, "
            f"got {dilation} with a weight of width {width}"
        )
    check_range("dilation", dilation, 1)
    return history


def _has_readable_values(indices: Tensor) -> bool:
    """Reading them from a GPU would need a sync."""
    return is_eager(indices) and indices.is_cpu


def _count_sequences(name: str, offsets: Tensor, x: Tensor) -> int:
    check_tensor(name, offsets, ("sequences + 1",), x, INDICES)
    if is_known(offsets.shape[0] == 0):
        raise ArgumentError(f"{name} must hold at least one offset, got none")
    return offsets.shape[0] - 1


def _are_ordered(offsets: Tensor) -> Tensor:
    return (offsets[0] == 0) & (offsets[1:] >= offsets[:-1]).all()


def check_offsets(offsets: Tensor, x: Tensor) -> int:
    """`x` is (1, channels, tokens) or (tokens, channels). Returns the number of sequences."""
    sequences = _count_sequences("cu_seqlens", offsets, x)
    batch_size, tokens = (x.shape[0], x.shape[2]) if x.dim() == 3 else (1, x.shape[0])
    if is_known(batch_size != 1):
        raise ArgumentError(f"x must have a batch size of 1 with cu_seqlens, got {batch_size}")
    if _has_readable_values(offsets) and not (_are_ordered(offsets) and int(offsets[-1]) <= tokens):
        raise ArgumentError(f"cu_seqlens {_ORDER} {tokens} or before, got {offsets}")
    return sequences


def check_flat_offsets(name: str, offsets: Tensor, x: Tensor, may_pad: bool = False) -> None:
    """transformers' offsets count through all the rows of `x`. A GPU asserts on their values."""
    check_tensor("x", x, _AXES, x)
    _count_sequences(name, offsets, x)
    padding, rule = x.shape[0] * x.shape[2] - offsets[-1], f"{name} {_ORDER} the number of tokens"
    is_right = _are_ordered(offsets) & (padding >= 0 if may_pad else padding == 0)
    if _has_readable_values(offsets) and not is_right:
        raise ArgumentError(f"{rule}, {x.shape[0] * x.shape[2]}, got {offsets}")
    torch._assert_async(is_right, rule)


def states_shape(conv: Conv | Backward) -> tuple[int, int, int]:
    """Checks what a forward and a backward share."""
    x, history = conv.x, _check_filter(conv)
    sequences, _, length = x.shape
    check_tensor("seq_idx", conv.seq_idx, (sequences, length), x, INDICES, optional=True)
    if conv.cu_seqlens is not None and conv.seq_idx is None:
        sequences = check_offsets(conv.cu_seqlens, x)
    shape = (sequences, conv.weight.shape[0], history)
    check_tensor("initial_states", conv.initial_states, shape, x, optional=True)
    return shape


def live_slots(call: PoolCall) -> Tensor | None:
    """Each sequence's slot, with -1 in place of `pad_slot_id`. None if each has its own."""
    slots, offsets = call.conv_state_indices, getattr(call, "cu_seqlens", None)
    if call.pad_slot_id < 0:
        return slots
    if slots is None:
        sequences = call.x.shape[0] if offsets is None else offsets.shape[0] - 1
        slots = torch.arange(sequences, device=call.x.device)
    return torch.where(slots.long() == call.pad_slot_id, -1, slots)


def _check_pool(call: PoolCall, sequences: int, history: int) -> None:
    x, shape = call.x, ("slots", call.weight.shape[0], "columns")
    check_tensor("conv_state", call.conv_state, shape, x, written=True)
    slots = call.conv_state_indices
    check_tensor("conv_state_indices", slots, (sequences,), x, INDICES, optional=True)
    check_range("pad_slot_id", call.pad_slot_id, -MAX_INT64 - 1)
    pool_size, _, columns = call.conv_state.shape
    _check_count("conv_state", "columns, for (width - 1) * dilation", columns, history)
    if slots is None:
        _check_count("conv_state", "slots, one for each sequence", pool_size, sequences)
    if slots is not None and _has_readable_values(slots) and sequences:
        last = int(live_slots(call).max())  # type: ignore[union-attr]
        if last >= pool_size:
            raise ArgumentError(f"conv_state_indices must be below {pool_size}, got {last}")


def check_outs(call: Any) -> None:
    """Comes after the check of its kind."""
    if (outs := getattr(call, "outs", None)) is None:
        return
    x, sizes = call.x, call.fuse._sizes(call.x)
    if len(outs) != len(sizes):
        raise ArgumentError(f"out must have {len(sizes)} parts, a tensor each, got {len(outs)}")
    for out, size in zip(outs, sizes):
        check_tensor("out", out, (x.shape[0], size, *x.shape[2:]), x, (x.dtype,), written=True)
    tensors = [field for field in (*call, *outs) if isinstance(field, Tensor)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise ArgumentError("out can't be given where an argument requires grad: use no_grad()")


def check_overlap(
    fields: Iterable[tuple[str, Any]], written: Sequence[str], may_be_x: bool = False
) -> None:
    """A tensor in one of the `written` fields must overlap no other argument."""
    tensors = [
        (field, tensor)
        for field, value in fields
        for tensor in (value if isinstance(value, (list, tuple)) else (value,))
        if isinstance(tensor, Tensor)
    ]
    may_be_same = ("final_states_out", "initial_states"), ("outs", "x" if may_be_x else None)
    for place, (field, tensor) in enumerate(tensors):
        for other_place, (other_field, other) in enumerate(tensors if field in written else ()):
            is_new_pair = other_place < place or other_field not in written
            if not is_new_pair or not overlaps(tensor, other):
                continue
            if not ((field, other_field) in may_be_same and is_same(tensor, other)):
                name, other_name = (each.replace("outs", "out") for each in (field, other_field))
                other_name = "another of its parts" if field == other_field else other_name
                raise ArgumentError(f"{name} is written, so it must not overlap {other_name}")


def forward(conv: Conv) -> None:
    buffer, shape = conv.final_states_out, states_shape(conv)
    check_tensor("final_states_out", buffer, shape, conv.x, optional=True, written=True)


def backward(call: Backward) -> None:
    x, shape = call.x, states_shape(call)
    for dout, size in zip(call.douts, call.fuse._sizes(x)):
        check_tensor("dout", dout, (x.shape[0], size, x.shape[2]), x, (x.dtype,))
    check_tensor("dfinal_states", call.dfinal_states, shape, x, optional=True)
    check_tensor("dx", call.dx, x.shape, x, (x.dtype,), optional=True, written=True)


def update(call: Update) -> None:
    x = call.x
    history = _check_filter(call, _AXES[:2] if isinstance(x, Tensor) and x.dim() < 3 else _AXES)
    _check_pool(call, x.shape[0], history)
    check_tensor("cache_seqlens", call.cache_seqlens, (x.shape[0],), x, INDICES, optional=True)


def prefill(call: Prefill) -> None:
    x, history = call.x, _check_filter(call, ("batch", "channels", "tokens"))
    sequences = check_offsets(call.cu_seqlens, x)
    _check_pool(call, sequences, history)
    flags = call.has_initial_state
    check_tensor("has_initial_state", flags, (sequences,), x, _FLAGS, optional=True)


def draft(call: Draft) -> None:
    x, history = call.x, _check_filter(call)
    sequences = x.shape[0] if call.cu_seqlens is None else check_offsets(call.cu_seqlens, x)
    _check_count("x", "tokens", x.shape[2], most=MAX_DRAFT_SIZE)
    _check_count("x", "sequences", sequences, most=MAX_DRAFT_SIZE)
    _check_pool(call, sequences, history)
    if not call.history_at_front:
        _check_count("conv_state", "columns", call.conv_state.shape[2], most=MAX_DRAFT_SIZE)
    count_name = "num_accepted" if call.history_at_front else "num_rejected"
    check_tensor(count_name, call.counts, (sequences,), x, INDICES, optional=True)
    check_tensor("window_indices", call.window_indices, (sequences,), x, INDICES, optional=True)
    tokens = x.shape[0], x.shape[2]
    check_tensor("parents", call.parents, tokens, x, INDICES, optional=True)
    if any(link is not None for link in (call.first_child, call.next_sibling, call.parents_out)):
        check_tensor("first_child", call.first_child, tokens, x, INDICES)
        check_tensor("next_sibling", call.next_sibling, tokens, x, INDICES)
        check_tensor("parents_out", call.parents_out, tokens, x, INDICES, written=True)
        if call.parents is not None or call.cu_seqlens is not None:
            raise ArgumentError("first_child must come without parents and cu_seqlens")
    if call.windows is not None:
        _check_windows(call, call.windows, sequences, history)
    elif call.window_indices is not None:
        raise ArgumentError("windows must be given with window_indices, got None")
    if call.cu_seqlens is None:
        _check_room(call, x.shape[2], history)
    if _has_readable_values(x) and x.shape[2] > 0:
        _check_draft_values(call, count_name, sequences, history)


def _check_windows(call: Draft, windows: Tensor, sequences: int, history: int) -> None:
    shape = "rows", "steps", call.weight.shape[0], history
    check_tensor("windows", windows, shape, call.x, written=True)
    if call.window_indices is None:
        _check_count("windows", "rows, one for each sequence", windows.shape[0], sequences)
    is_tree = call.parents is not None or call.first_child is not None
    slides = is_known(windows.stride(1) == windows.stride(3)) and is_known(windows.numel() > 0)
    if is_tree and slides and is_known(windows.shape[1] > 1) and is_known(history > 1):
        raise ArgumentError(f"windows must not overlap for a tree, got strides {windows.stride()}")


def _check_room(call: Draft, tokens: int, history: int) -> None:
    """`tokens` are those of the longest sequence."""
    if call.history_at_front and call.counts is not None:
        columns = call.conv_state.shape[2]
        _check_count("conv_state", "columns with num_accepted", columns, history + tokens - 1)
    if call.windows is not None:
        _check_count("windows", "steps, one for each token", call.windows.shape[1], tokens)


def _check_draft_values(call: Draft, count_name: str, sequences: int, history: int) -> None:
    """Skips padding and empty sequences, whose entries engines leave unset."""
    length, slots, least = call.x.shape[2], live_slots(call), int(call.history_at_front)
    offsets = torch.arange(sequences + 1) * length if call.cu_seqlens is None else call.cu_seqlens
    for index, (begin, end) in enumerate(itertools.pairwise(offsets.tolist())):
        if begin == end or (slots is not None and slots[index] < 0):
            continue
        _check_room(call, end - begin, history)
        if call.counts is not None:
            most = least + call.conv_state.shape[2] - history
            check_range(f"{count_name}[{index}]", call.counts[index], least, most)
        if call.windows is not None and call.window_indices is not None:
            row = call.window_indices[index].clamp(min=-1)
            check_range(f"window_indices[{index}]", row, -1, call.windows.shape[0] - 1)
        parents = [] if call.parents is None else call.parents.flatten()[begin + 1 : end].tolist()
        for step, parent in enumerate(parents, 1):
            check_range(f"parents, at token {step} of sequence {index},", parent, 0, step - 1)


def varlen_states(call: VarlenStates) -> None:
    check_tensor("x", call.x, ("tokens", "channels"), call.x)
    check_offsets(call.cu_seqlens, call.x)
    check_range("state_len", call.state_len, 0)
