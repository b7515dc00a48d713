"""A call's arguments as named tuples, in the order of the ops' schemas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

# The values of `activation`.
IDENTITY, SILU, RELU = range(3)


class Conv(NamedTuple):
    """What a convolution and its backward share.

    An op takes the `tensors`, then arguments of its own, then the `options`. These are
    methods, as Dynamo cannot trace a named tuple's properties in torch 2.10.
    """

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    seq_idx: Tensor | None
    cu_seqlens: Tensor | None
    initial_states: Tensor | None
    activation: int
    dilation: int

    def tensors(self) -> tuple[Any, ...]:
        return self[:_TENSORS]

    def options(self) -> tuple[Any, ...]:
        return self[_TENSORS:]

    def history(self) -> int:
        return (self.weight.shape[1] - 1) * self.dilation

    def replace(self, **changes: Any) -> Conv:
        """As `_replace`, which Dynamo cannot trace in torch 2.10."""
        fields: dict[str, Any] = dict(zip(Conv._fields, self))
        return Conv(**{**fields, **changes})


_TENSORS = Conv._fields.index("activation")
OPTION_COUNT = len(Conv._fields) - _TENSORS


class Update(NamedTuple):
    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None
    cache_seqlens: Tensor | None
    conv_state_indices: Tensor | None
    activation: int
    dilation: int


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


class Draft(NamedTuple):
    """A tree comes as `parents`, or as the two links, which are turned into `parents_out`.

    `counts` are of rejected tokens, or in the engines' layout, `history_at_front`, accepted ones.
    """

    x: Tensor
    conv_state: Tensor
    weight: Tensor
    bias: Tensor | None
    cu_seqlens: Tensor | None
    conv_state_indices: Tensor | None
    counts: Tensor | None
    parents: Tensor | None
    first_child: Tensor | None
    next_sibling: Tensor | None
    parents_out: Tensor | None
    windows: Tensor | None
    window_indices: Tensor | None
    activation: int
    dilation: int
    history_at_front: bool = True  # as in the programs that were stored without it


PoolCall = Update | Prefill | Draft


class VarlenStates(NamedTuple):
    x: Tensor
    cu_seqlens: Tensor
    state_len: int


def split_conv(*arguments: Any) -> tuple[Any, ...]:
    """Turns the arguments of a convolution's op into a `Conv`, followed by the op's own."""
    own = arguments[_TENSORS:-OPTION_COUNT]
    return Conv(*arguments[:_TENSORS], *arguments[-OPTION_COUNT:]), *own


# A backend's ops. Each entry groups the flat arguments of the op's schema, for its check and for
# the backends that are written in Python.
OPS: dict[str, Any] = {
    "forward": split_conv,
    "backward": split_conv,
    "update": lambda *arguments: (Update(*arguments),),
    "prefill": lambda *arguments: (Prefill(*arguments),),
    "draft": lambda *arguments: (Draft(*arguments),),
    "varlen_states": lambda *arguments: (VarlenStates(*arguments),),
}

# These take the arguments of the op without the prefix, then `Fusion._options`.
FUSED_OPS = ("fused_forward", "fused_backward")
FUSION_OPTION_COUNT = 4
# The same, with `pad_slot_id` and a list of given outputs before the fusion, which may be none.
TRIED_OPS = {"update": "try_update", "prefill": "try_prefill", "draft": "try_draft"}
NO_PAD_SLOT = -1
NO_FUSION = 0, (), (), 0.0


def changed_by(op: str, arguments: Sequence[Any]) -> tuple[Tensor, ...]:
    """The arguments that "update", "prefill" or "draft" writes to."""
    if op != "draft":
        return (arguments[1],)
    call = Draft(*arguments)
    written = call.conv_state, call.parents_out, call.windows
    return tuple(tensor for tensor in written if tensor is not None)
