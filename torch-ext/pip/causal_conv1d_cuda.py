"""Stands in for the Dao-AILab package's extension module, which mamba_ssm up to 2.2.4 imports.

Its arguments changed from release to release. All are positional, and their number tells the forms
apart. As with a C++ function, nothing here is recorded by autograd.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from causal_conv1d import _arguments, _checks, cpp_functions

_FWD_FORMS = (
    "x weight bias silu",
    "x weight bias seq_idx silu",
    "x weight bias seq_idx initial_states final_states_out silu",
    "x weight bias seq_idx initial_states out final_states_out silu",
)
_BWD_FORMS = (
    "x weight bias dout dx silu",
    "x weight bias dout seq_idx dx silu",
    "x weight bias dout seq_idx initial_states dfinal_states dx return_dinitial_states silu",
    "x weight bias dout seq_idx initial_states dfinal_states dx dweight dbias dinitial_states silu",
)
_UPDATE_FORMS = (
    "x conv_state weight bias silu",
    "x conv_state weight bias silu cache_seqlens",
    "x conv_state weight bias silu cache_seqlens conv_state_indices",
    "x conv_state weight bias out silu cache_seqlens conv_state_indices",
)


class _Arguments:
    """A call's arguments by name. One that its form lacks is None."""

    def __init__(self, function: str, forms: tuple[str, ...], values: tuple[Any, ...]) -> None:
        for form in forms:
            if form.count(" ") + 1 == len(values):
                vars(self).update(zip(form.split(), values))
                return
        wanted = " or ".join(f"({form.replace(' ', ', ')})" for form in forms)
        raise TypeError(f"{function} takes {wanted}, got {len(values)} arguments")

    def __getattr__(self, name: str) -> Any:
        return None

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def check_out(self) -> None:
        """Ahead of the call, which writes states. The call reports a faulty `x` itself."""
        if "out" in self and isinstance(self.x, Tensor):
            _checks.check_tensor("out", self.out, self.x.shape, self.x, written=True)


@torch.no_grad()
def causal_conv1d_fwd(*arguments: Any) -> Tensor:
    """Returns the output, and fills `out` and `final_states_out` where they are given."""
    call = _Arguments("causal_conv1d_fwd", _FWD_FORMS, arguments)
    call.check_out()
    out = cpp_functions.causal_conv1d_fwd_function(
        call.x,
        call.weight,
        call.bias,
        call.seq_idx,
        call.initial_states,
        call.final_states_out,
        call.silu,
    )
    return call.out.copy_(out) if "out" in call else out


@torch.no_grad()
def causal_conv1d_bwd(*arguments: Any) -> list[Tensor | None]:
    """Returns `dx`, `dweight`, `dbias` and, in the forms that have states, `dinitial_states`."""
    call = _Arguments("causal_conv1d_bwd", _BWD_FORMS, arguments)
    if "dweight" in call:
        return _fill_gradients(call)
    results = _gradients(call, call.weight, call.bias, call.return_dinitial_states)
    return results if "initial_states" in call else results[:3]


def _gradients(
    call: _Arguments, weight: Any, bias: Any, with_dinitial: bool
) -> list[Tensor | None]:
    states = call.initial_states, call.dfinal_states
    return list(
        cpp_functions.causal_conv1d_bwd_function(
            call.x,
            weight,
            bias,
            call.dout,
            call.seq_idx,
            *states,
            call.dx,
            with_dinitial,
            call.silu,
        )
    )


def _fill_gradients(call: _Arguments) -> list[Tensor | None]:
    x, weight, bias = call.x, call.weight, call.bias
    conv = _arguments.Conv(x, weight, bias, call.seq_idx, None, call.initial_states, 0, dilation=1)
    states_shape = _checks.check_conv(conv)
    shapes = {"dweight": weight.shape, "dbias": weight.shape[:1], "dinitial_states": states_shape}
    for name, shape in shapes.items():
        optional = name != "dweight"
        _checks.check_tensor(name, getattr(call, name), shape, x, optional=optional, written=True)

    # A gradient has its parameter's dtype, and these must not be rounded to 16 bits on the way.
    bias = weight.new_zeros(shapes["dbias"]) if bias is None else bias
    weight, bias = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in (weight, bias))
    dx, *values = _gradients(call, weight, bias, call.dinitial_states is not None)
    results = [getattr(call, name) for name in shapes]
    return [dx, *(None if to is None else to.copy_(value) for to, value in zip(results, values))]


@torch.no_grad()
def causal_conv1d_update(*arguments: Any) -> Tensor:
    """Returns the output, fills `out` where it is given, and changes `conv_state` in place."""
    call = _Arguments("causal_conv1d_update", _UPDATE_FORMS, arguments)
    call.check_out()
    out = cpp_functions.causal_conv1d_update_function(
        call.x,
        call.conv_state,
        call.weight,
        call.bias,
        call.silu,
        call.cache_seqlens,
        call.conv_state_indices,
    )
    return call.out.copy_(out) if "out" in call else out
