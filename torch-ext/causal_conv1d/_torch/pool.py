"""The paths from an update, a prefill or a draft to a backend, with all their options.

A native library takes `pad_slot_id` and `out` itself. Elsewhere they are composed around the call
without them, so the registered ops and the other backends know of neither.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .._arguments import NO_FUSION, NO_PAD_SLOT, TRIED_OPS, PoolCall, changed_by
from .._backends import BACKENDS
from .._backends.timeline import safe_offsets, sequence_of_tokens
from .._checks import ArgumentError, as_integer
from .._fusions import Fusion, Split, check_type
from .._pool_options import checked_call
from . import fused
from .modes import any_requires_grad, is_eager, mark_changed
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

    call = checked_call(op, arguments, fuse, pad_slot, given)
    results = _without_options(op, tuple(call), fuse)
    if out is None:
        return results
    is_padding = _padding_of(call)
    for target, result in zip(given, results if isinstance(fuse, Split) else (results,)):
        # A native kernel writes to an inference tensor in any mode.
        is_inference = is_eager(target) and target.is_inference()
        with torch.inference_mode() if is_inference else contextlib.nullcontext():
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


def _padding_of(call: PoolCall) -> Tensor | None:
    """A mask that broadcasts over the output, or None where there can be no padding."""
    x, slots, offsets = call.x, call.conv_state_indices, getattr(call, "cu_seqlens", None)
    if offsets is None:
        return None if slots is None else (slots < 0).view(-1, *[1] * (x.dim() - 1))
    is_padding = torch.zeros_like(offsets[1:], dtype=torch.bool) if slots is None else slots < 0
    # The tokens past the last offset count as one more sequence.
    is_padding = torch.cat([is_padding, is_padding.new_ones(1)])
    return is_padding[sequence_of_tokens(safe_offsets(offsets, x.shape[2]), x.shape[2])]
