"""The checks of `pad_slot_id` and `out`, which the ops on a pool share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from . import _checks
from ._arguments import OPS, PoolCall, Prefill
from ._checks import ArgumentError, check_offsets, check_tensor
from ._fusions import Fusion, Gated, Split, check_input, stand_in
from ._torch.modes import address_of, is_known


def checked_call(
    op: str, arguments: Sequence[Any], fuse: Fusion | None, pad_slot: int, outs: Sequence[Tensor]
) -> PoolCall:
    """Checks all of a call, and returns it with -1 in place of each `pad_slot`."""
    (call,) = OPS[op](*arguments)
    if not -_checks.MAX_INT64 - 1 <= pad_slot <= _checks.MAX_INT64:
        raise ArgumentError(f"pad_slot_id must fit in 64 bits, got {pad_slot}")
    if pad_slot >= 0:
        call = _with_negative_padding(call, pad_slot)
    getattr(_checks, op)(call if fuse is None else stand_in(call, fuse))
    if outs:
        _check_outs(call, fuse, outs)
    return call


def _with_negative_padding(call: Any, pad_slot: int) -> PoolCall:
    check_input(call, Fusion())
    x, slots, offsets = call.x, call.conv_state_indices, getattr(call, "cu_seqlens", None)
    if slots is None:
        sequences = x.shape[0] if offsets is None else check_offsets(offsets, x)
        # A GPU could not raise for this once the slots are values.
        _checks.check_own_slots(call, sequences)
        slots = torch.arange(sequences, device=x.device)
    check_tensor("conv_state_indices", slots, ("sequences",), x, _checks.INDICES)
    slots = torch.where(slots.long() == pad_slot, -1, slots)
    place = type(call)._fields.index("conv_state_indices")
    return type(call)(*call[:place], slots, *call[place + 1 :])


def _check_outs(call: PoolCall, fuse: Fusion | None, outs: Sequence[Tensor]) -> None:
    x = call.x
    sizes = (x.shape[1],) if fuse is None else fuse._sizes(x)
    if len(outs) != len(sizes):
        raise ArgumentError(
            f"out must have a tensor for each of {len(sizes)} parts, got {len(outs)}"
        )
    may_be_x = not isinstance(call, Prefill) and not isinstance(fuse, (Gated, Split))
    for out, size in zip(outs, sizes):
        check_tensor("out", out, (x.shape[0], size, *x.shape[2:]), x, (x.dtype,), written=True)
        if _starts_with(out, x) and not (may_be_x and _has_same_steps(out, x)):
            raise ArgumentError(
                "out must not overlap x, except as x itself in an update or a draft without Gated "
                "or Split"
            )
        if _starts_with(out, call.conv_state):
            raise ArgumentError("out must not overlap conv_state")
    tensors = x, call.conv_state, call.weight, call.bias, getattr(call, "windows", None), *outs
    if is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors):
        raise ArgumentError(
            "out can't be given where an argument requires grad: call it under torch.no_grad()"
        )


def _starts_with(out: Tensor, other: Tensor) -> bool:
    """Only the start is compared, as slices of one buffer may interleave and share no element."""
    if is_known(out.numel() == 0):
        return False
    return out is other or 0 != address_of(out) == address_of(other)


def _has_same_steps(out: Tensor, x: Tensor) -> bool:
    axes = zip(x.shape, x.stride(), out.stride())
    return not any(is_known(size > 1) and is_known(ours != theirs) for size, ours, theirs in axes)
