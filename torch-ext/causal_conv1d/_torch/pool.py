"""The paths from an update, a prefill or a draft to a backend, with all their options.

A native library takes `pad_slot_id` and `out` itself. Elsewhere they are composed around the call
without them, so the registered ops and the other backends know of neither.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .. import _checks
from .._arguments import NO_FUSION, NO_PAD_SLOT, OPS, TRIED_OPS, PoolCall, Prefill, changed_by
from .._backends import BACKENDS
from .._backends.timeline import safe_offsets, sequence_of_tokens
from .._checks import ArgumentError, as_integer, check_tensor
from .._fusions import Fusion, Gated, Split, check_type, stand_in
from . import fused
from .modes import address_of, any_requires_grad, is_eager, is_known, mark_changed
from .no_gradient import run_without_gradient


def run(op: str, arguments: tuple[Any, ...], fuse: Fusion | None, pad_slot: Any, out: Any) -> Any:
    """Returns what "update", "prefill" or "draft" does."""
    if out is None and pad_slot is None:
        return _without_options(op, arguments, fuse)
    if fuse is not None:
        check_type(fuse)
    if type(pad_slot) is not int:
        pad_slot = NO_PAD_SLOT if pad_slot is None else as_integer("pad_slot_id", pad_slot)
    given = () if out is None else _parts(out) if isinstance(fuse, Split) else (out,)
    x = arguments[0]
    if is_eager(x) and not (is_grad_enabled() and any_requires_grad(*arguments, *given)):
        options = NO_FUSION if fuse is None else fuse._options()
        outs = getattr(BACKENDS[x.device], TRIED_OPS[op])(*arguments, pad_slot, given, *options)
        if outs:
            mark_changed((*changed_by(op, arguments), *given))
            return out if given else outs[0] if fuse is None else fuse._result(outs)

    (call,) = OPS[op](*arguments)
    if pad_slot >= 0:
        call = _with_negative_padding(op, call, fuse, pad_slot)
    if out is None:
        return _without_options(op, tuple(call), fuse)
    _check_call(op, call, fuse)
    _check_outs(call, fuse, given)
    results = _without_options(op, tuple(call), fuse)
    is_padding = _padding_of(call)
    for target, result in zip(given, results if isinstance(fuse, Split) else (results,)):
        target.copy_(result if is_padding is None else torch.where(is_padding, target, result))
    return out


def _without_options(op: str, arguments: tuple[Any, ...], fuse: Fusion | None) -> Any:
    if fuse is not None:
        return fused.on_pool(op, arguments, fuse)
    x = arguments[0]
    if not is_eager(x) or (is_grad_enabled() and any_requires_grad(*arguments)):
        return run_without_gradient(op, *arguments)
    out = getattr(BACKENDS[x.device], op)(*arguments)
    mark_changed(changed_by(op, arguments))
    return out


def _parts(out: Any) -> Sequence[Tensor]:
    if not isinstance(out, (tuple, list)):
        raise TypeError(f"out must be a tuple of tensors with Split, got {type(out).__name__}")
    if not out:
        raise ArgumentError("out must have a tensor for each part, got none")
    return out


def _check_call(op: str, call: Any, fuse: Fusion | None) -> None:
    getattr(_checks, op)(call if fuse is None else stand_in(call, fuse))


def _with_negative_padding(op: str, call: Any, fuse: Fusion | None, pad_slot: int) -> PoolCall:
    if pad_slot > _checks.MAX_INT64:
        raise ArgumentError(f"pad_slot_id must fit in 64 bits, got {pad_slot}")
    slots, offsets = call.conv_state_indices, getattr(call, "cu_seqlens", None)
    if slots is None:
        _check_call(op, call, fuse)
        sequences = call.x.shape[0] if offsets is None else offsets.shape[0] - 1
        slots = torch.arange(sequences, device=call.x.device)
    check_tensor("conv_state_indices", slots, ("sequences",), slots, _checks.INDICES)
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
    tensors = x, call.conv_state, call.weight, call.bias, *outs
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


def _padding_of(call: PoolCall) -> Tensor | None:
    """A mask that broadcasts over the output, or None where there can be no padding."""
    x, slots, offsets = call.x, call.conv_state_indices, getattr(call, "cu_seqlens", None)
    if offsets is None:
        return None if slots is None else (slots < 0).view(-1, *[1] * (x.dim() - 1))
    is_padding = torch.zeros_like(offsets[1:], dtype=torch.bool) if slots is None else slots < 0
    # The tokens past the last offset count as one more sequence.
    is_padding = torch.cat([is_padding, is_padding.new_ones(1)])
    return is_padding[sequence_of_tokens(safe_offsets(offsets, x.shape[2]), x.shape[2])]
