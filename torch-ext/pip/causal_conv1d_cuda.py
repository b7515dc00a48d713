"""Stands in for the Dao-AILab package's extension module, which mamba_ssm up to 2.2.4 imports.

Its arguments changed from release to release. All are positional, and their number tells the forms
apart. As with a C++ function, nothing here is recorded by autograd.
"""

from typing import Any

import torch
from torch import Tensor

from causal_conv1d import cpp_functions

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


def _call(function: Any, forms: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    """Calls one of `cpp_functions`, which has the third form. What a form lacks is None."""
    for form in forms:
        if form.count(" ") + 1 == len(values):
            given = dict(zip(form.split(), values))
            return function(*map(given.get, forms[2].split()))
    wanted = " or ".join(f"({form.replace(' ', ', ')})" for form in forms)
    raise TypeError(f"the function takes {wanted}, got {len(values)} arguments")


@torch.no_grad()
def causal_conv1d_fwd(*arguments: Any) -> Tensor:
    """Returns the output, and fills `out` and `final_states_out` where they are given."""
    if len(arguments) != 8:
        return _call(cpp_functions.causal_conv1d_fwd_function, _FWD_FORMS, arguments)
    cpp_functions._causal_conv1d_fwd_cpp(*arguments)
    return arguments[5]


@torch.no_grad()
def causal_conv1d_bwd(*arguments: Any) -> list[Tensor | None]:
    """Returns `dx`, `dweight`, `dbias` and, in the forms that have states, `dinitial_states`."""
    if len(arguments) != 12:
        results = _call(cpp_functions.causal_conv1d_bwd_function, _BWD_FORMS, arguments)
        return list(results if len(arguments) == 10 else results[:3])
    cpp_functions._causal_conv1d_bwd_cpp(*arguments)
    return list(arguments[7:11])


@torch.no_grad()
def causal_conv1d_update(*arguments: Any) -> Tensor:
    """Returns the output, fills `out` where it is given, and changes `conv_state` in place."""
    if len(arguments) != 8:
        return _call(cpp_functions.causal_conv1d_update_function, _UPDATE_FORMS, arguments)
    cpp_functions._causal_conv1d_update_cpp(*arguments)
    return arguments[4]
