"""Runs a call that no kernel serves whole, as the steps that define its options."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.calls import Backward, Call, Conv, PoolCall, replace
from .._core.checks import live_slots
from .._core.fusion import UNFUSED
from .._core.results import Gradients
from .boundaries import safe_offsets, sequence_of_tokens


def compose(
    call: Call, convolve: Callable[[Call], list[Tensor]], keeps_fusion: bool = False
) -> list[Tensor]:
    """`convolve` gets the checked call with no options, or with only its fusion."""
    assert not isinstance(call, Backward)
    as_steps, kept = (UNFUSED, call.fuse) if keeps_fusion else (call.fuse, UNFUSED)
    slots = None if isinstance(call, Conv) else live_slots(call)
    x, skip = as_steps._prologue(call.x)
    plain = replace(call, x=x, conv_state_indices=slots, pad_slot_id=-1, outs=None, fuse=kept)
    y, *others = convolve(plain)
    results = [*as_steps._epilogue(skip, y), *others]
    if call.outs:
        is_padding = None if isinstance(call, Conv) else _padding(call, slots)
        for place, out in enumerate(call.outs):
            new = results[place]  # Padding keeps the value that it has in `out`.
            results[place] = out.copy_(new if is_padding is None else out.where(is_padding, new))
    return results


def _padding(call: PoolCall, slots: Tensor | None) -> Tensor | None:
    """A mask that broadcasts over the output, or None where there can be no padding."""
    x, offsets = call.x, getattr(call, "cu_seqlens", None)
    if offsets is None:
        return None if slots is None else (slots < 0).view(-1, *[1] * (x.dim() - 1))
    is_padding = torch.zeros_like(offsets[1:], dtype=torch.bool) if slots is None else slots < 0
    # The tokens past the last offset count as one more sequence.
    is_padding = torch.cat([is_padding, is_padding.new_ones(1)])
    return is_padding[sequence_of_tokens(safe_offsets(offsets, x.shape[2]), x.shape[2])]


def compose_gradients(
    call: Backward, convolve: Callable[[Conv], Any], differentiate: Callable[[Backward], Gradients]
) -> Gradients:
    """The two functions get unfused calls."""
    x, fuse, douts = call.x, call.fuse, call.douts
    plain = replace(call, x=fuse._prologue(x)[0], fuse=UNFUSED)

    def y() -> Tensor:
        return convolve(plain.forward())[0].to(x.dtype)

    results = differentiate(replace(plain, douts=[fuse._dy(x, y, douts)]))
    return results._replace(dx=fuse._dx(x, y, douts, results.dx))
