"""A call's arguments as a named tuple, in the order of its native op's schema.

A backend refuses a wrong call by raising. It may also decline one that has `pad_slot_id`, `outs` or
a fusion, and `compose` then runs it as a plain one, which is never declined.
A call's results are a list: its outputs, then any new final states.
Code that Dynamo traces must pass `fuse`, as torch 2.10 can't trace that default.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .fusion import UNFUSED, Fusion


class Conv(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None
    initial_states: Tensor | None
    activation: int
    dilation: int
    final_states_out: Tensor | None = None
    final_dtype: torch.dtype | None = None  # asks for new final states
    outs: Sequence[Tensor] | None = None
    fuse: Fusion = UNFUSED

    def inputs(self) -> tuple[Any, ...]:
        """The tensors that a backward needs. Dynamo can't trace a property in torch 2.10."""
        return self.x, self.weight, self.bias, self.seq_idx, self.cu_seqlens, self.initial_states

    def history(self) -> int:
        return (self.weight.shape[1] - 1) * self.dilation


class Backward(NamedTuple):
    """Its results are dx, dweight, and those of dbias and dinitial_states that it has."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None
    initial_states: Tensor | None
    activation: int
    dilation: int
    douts: Sequence[Tensor]
    dfinal_states: Tensor | None = None
    with_dinitial: bool = False
    dx: Tensor | None = None
    fuse: Fusion = UNFUSED

    def forward(self) -> Conv:
        x, weight, bias, seq_idx, cu_seqlens, states, activation, dilation, *_, fuse = self
        return Conv(x, weight, bias, seq_idx, cu_seqlens, states, activation, dilation, fuse=fuse)


class Update(NamedTuple):
    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None
    cache_seqlens: Tensor | None
    conv_state_indices: Tensor | None
    activation: int
    dilation: int
    pad_slot_id: int = -1
    outs: Sequence[Tensor] | None = None
    fuse: Fusion = UNFUSED


class Prefill(NamedTuple):
    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor
    conv_state_indices: Tensor | None
    has_initial_state: Tensor | None
    activation: int
    dilation: int
    pad_slot_id: int = -1
    outs: Sequence[Tensor] | None = None
    fuse: Fusion = UNFUSED


class Draft(NamedTuple):
    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None = None
    conv_state_indices: Tensor | None = None
    counts: Tensor | None = None  # of rejected tokens, or with `history_at_front` of accepted ones
    parents: Tensor | None = None
    first_child: Tensor | None = None  # With the next, a tree as links. It becomes `parents_out`.
    next_sibling: Tensor | None = None
    parents_out: Tensor | None = None
    windows: Tensor | None = None
    window_indices: Tensor | None = None
    activation: int = 0
    dilation: int = 1
    history_at_front: bool = True  # the layout of the engines, and of programs stored without it
    pad_slot_id: int = -1
    outs: Sequence[Tensor] | None = None
    fuse: Fusion = UNFUSED


class VarlenStates(NamedTuple):
    x: Tensor
    cu_seqlens: Tensor
    state_len: int


PoolCall = Update | Prefill | Draft
Call = TypeVar("Call", bound=Conv | Backward | PoolCall)


def replace(call: Call, **changes: Any) -> Call:
    """As `_replace`, which Dynamo 2.10 can't trace. It skips a field that the call lacks."""
    return type(call)(*map(changes.get, type(call)._fields, call))  # type: ignore[return-value]
