"""The table of calls, with a row for each kind."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from . import checks
from .calls import Backward, Conv, Draft, Prefill, Update, VarlenStates


class Kind(NamedTuple):
    name: str  # of its native op, and of its function in a backend that is written in Python
    check: Callable[[Any], object]
    written: tuple[str, ...]  # its fields that are written, besides `outs`
    may_write_x: bool = False  # whether `out` may be `x`


KINDS = {
    Conv: Kind("forward", checks.forward, ("final_states_out",)),
    Backward: Kind("backward", checks.backward, ("dx",)),
    Update: Kind("update", checks.update, ("conv_state",), True),
    Prefill: Kind("prefill", checks.prefill, ("conv_state",)),
    Draft: Kind("draft", checks.draft, ("conv_state", "parents_out", "windows"), True),
    VarlenStates: Kind("varlen_states", checks.varlen_states, ()),
}


def check(call: Any) -> None:
    """Raises, and names the argument, if anything in the call is wrong."""
    kind = KINDS[type(call)]
    kind.check(call)
    checks.check_outs(call)
    # As `may_be_x` in binding/outputs.h.
    may_be_x = kind.may_write_x and call.fuse._slices == 1 and not call.fuse._has_parts
    checks.check_overlap(zip(type(call)._fields, call), (*kind.written, "outs"), may_be_x)


def written_by(call: Any) -> list[Tensor]:
    tensors = [*(getattr(call, "outs", None) or ())]
    for name in KINDS[type(call)].written:
        if (tensor := getattr(call, name)) is not None:
            tensors.append(tensor)
    return tensors
