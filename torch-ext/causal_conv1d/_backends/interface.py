"""What every backend offers, and how one is written in Python."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import results
from .._core.calls import Backward, Conv, Update, VarlenStates, replace
from .._core.fusion import UNFUSED
from .._core.kinds import KINDS, check, written_by
from .._core.modes import is_known, mark_changed
from .._core.results import Gradients, as_fused_output, as_gradients, as_output
from .compose import compose, compose_gradients


class Unavailable(Exception):
    """A backend cannot serve a device. The message gives the reason, and the cure if any."""


def _allowing_writes(call: Any) -> Any:
    """A kernel writes to an inference tensor in any mode, and PyTorch's ops only in that one."""
    is_inference = any(map(Tensor.is_inference, written_by(call)))
    return torch.inference_mode() if is_inference else torch.no_grad()


class Backend(abc.ABC):
    """Autograd is left to its callers."""

    name: str
    # These take a call's first fields, and return its output. A native one then needs no tuple.
    plain_forward: Callable[..., Tensor]
    plain_update: Callable[..., Tensor]
    varlen_states: Callable[..., Tensor]

    @abc.abstractmethod
    def serve(self, call: Any) -> list[Tensor]:
        """Checks the call and returns its results, or an empty list if it declines to run it."""

    def run(self, call: Any) -> list[Tensor]:
        """Serves or else composes the call, and advances the versions of what it writes."""
        outs = self.serve(call) or self.composed(call)
        mark_changed(written_by(call))
        return outs

    def composed(self, call: Any) -> list[Tensor]:
        if call.outs:
            with _allowing_writes(call):
                return compose(call, self.serve)
        # Detached, as autograd would forbid changing a view in place.
        return list(map(Tensor.detach, compose(call, self.serve)))

    def gradients(self, call: Backward) -> Gradients:
        """`run` for a backward."""
        if call.fuse is not UNFUSED:  # A fused kernel needs them in the layout of `x`.
            douts = [
                d if is_known(d.stride(1) == 1) else as_fused_output(d, call.x) for d in call.douts
            ]
            call = replace(call, douts=douts)
        if served := self.serve(call):
            return as_gradients(call, served)
        composed = compose_gradients(call, self.serve, self.gradients)
        return composed._replace(dx=as_output(composed.dx, call.x).detach())


class PythonBackend(Backend):
    """`module` has a function that fills the results of each kind of call. It gets no options."""

    def __init__(self, name: str, module: object) -> None:
        self.name, self._module = name, module
        self.plain_forward = lambda *fields: self.serve(Conv(*fields))[0]
        self.plain_update = lambda *fields: self.serve(Update(*fields))[0]
        self.varlen_states = lambda *fields: self.serve(VarlenStates(*fields))[0]

    def serve(self, call: Any) -> list[Tensor]:
        check(call)
        is_fused = getattr(call, "fuse", UNFUSED) is not UNFUSED
        if is_fused or getattr(call, "outs", None) or getattr(call, "pad_slot_id", -1) >= 0:
            return []
        fill = getattr(self._module, KINDS[type(call)].name) if self._module else lambda *_: None
        with _allowing_writes(call):
            if isinstance(call, Backward):
                fill(call, gradients := results.new_gradients(call))
                return [each for each in gradients if each is not None]
            x, states = call.x, []
            if isinstance(call, VarlenStates):
                out = results.new_states(x, call.cu_seqlens.shape[0] - 1, call.state_len, x.dtype)
            else:
                out = torch.empty_like(x)
            if isinstance(call, Conv) and call.final_dtype is not None:
                states = [results.new_conv_states(call, call.final_dtype)]
                call = replace(call, final_states_out=states[0])
            fill(call, out)
            return [out, *states]
