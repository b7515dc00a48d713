"""The samples of a packed batch, which travel from a model to its blocks among the arguments.

A checkpointed layer keeps its arguments for its second run, and other threads don't see them.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

KEYWORD = "causal_conv1d_packing"
# Marks a call as ours: an attribute of its filter module, or a keyword if it gets only a weight.
BUILD = "causal_conv1d_build"
MASKS = ("conv_mask", "attention_mask")
FLASH_MARKS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
MARKS = ("seq_idx", "cu_seqlens", "cu_seqlens_cpu", *FLASH_MARKS)

# Only so that a block can raise if the samples fail to reach it.
IN_PACKED_CALL = contextvars.ContextVar("in_packed_call", default=False)


class Packing:
    """`offsets` count through all the rows, and `bounds` is their CPU copy. Either may be None."""

    def __init__(self, starts: Tensor, offsets: Any, bounds: Any) -> None:
        self.seq_idx = starts.cumsum(1, dtype=torch.int32) - 1
        self.offsets, self.bounds = offsets, bounds
        self.layouts: dict[bool, tuple[Tensor, list[tuple[int, int]]]] = {}

    def regrouped(
        self, forward: Callable[..., Tensor], at_once: bool, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Runs `forward` on the samples as right-padded rows, which suits any causal block."""
        if at_once not in self.layouts:
            self.layouts[at_once] = self._lay_out(at_once)
        slots, shapes = self.layouts[at_once]
        sizes = [rows * length for rows, length in shapes]

        def groups(value: Any) -> list[Any]:
            if not isinstance(value, Tensor) or value.shape[:2] != self.seq_idx.shape:
                return [value] * len(shapes)
            padded = value.new_zeros(sum(sizes), *value.shape[2:])
            padded = padded.index_copy(0, slots.to(value.device), value.flatten(0, 1))
            return [part.unflatten(0, shape) for part, shape in zip(padded.split(sizes), shapes)]

        outs = [
            forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :]))).flatten(0, 1)
            for values in zip(*map(groups, (*args, *kwargs.values())))
        ]
        out = torch.cat(outs).index_select(0, slots.to(outs[0].device))
        return out.unflatten(0, self.seq_idx.shape)

    def _lay_out(self, at_once: bool) -> tuple[Tensor, list[tuple[int, int]]]:
        """Each token's place, and each group's shape. A group is less than half padding."""
        bounds, lengths = self.bounds, self.bounds.diff().tolist()
        shapes: list[tuple[int, int]] = []
        shifts, filled = [0] * len(lengths), 0
        for sample in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
            if not shapes or (not at_once and 2 * lengths[sample] <= shapes[-1][1]):
                shapes.append((0, lengths[sample]))
            rows, longest = shapes[-1]
            shapes[-1], shifts[sample] = (rows + 1, longest), filled
            filled += longest
        slots = (bounds.new_tensor(shifts) - bounds[:-1]).repeat_interleave(bounds.diff())
        slots += torch.arange(len(slots), device="cpu")
        return slots.to(self.seq_idx.device, non_blocking=True), shapes


def _into_mask(name: str, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get(KEYWORD) is None or kwargs.get(name, True) is not None:
        return None
    return args, {**kwargs, name: kwargs[KEYWORD]}


def ride_in_mask(layer: nn.Module) -> None:
    """Some layers hand no keywords to their blocks, but all hand them the padding mask."""
    has_attention = any(hasattr(module, "is_causal") for module in layer.modules())
    parameters = inspect.signature(type(layer).forward).parameters
    names = [name for name in MASKS[: 1 if has_attention else 2] if name in parameters]
    if names and not hasattr(layer, "_packing_hook"):
        hook = functools.partial(_into_mask, names[0])
        # Unpickling the handle reserves its id. Otherwise a new hook could replace this one.
        vars(layer)["_packing_hook"] = layer.register_forward_pre_hook(hook, with_kwargs=True)


class MarkSequences:
    """The hook in pickles of d91fbc0, which is removed as they load."""
