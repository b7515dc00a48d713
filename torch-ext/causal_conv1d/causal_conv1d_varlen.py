"""The Dao-AILab package's module of this name."""

from torch import Tensor

from . import _backends, _core, _functions

causal_conv1d_varlen_states = _functions.causal_conv1d_varlen_states


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """`causal_conv1d_varlen_states` in plain PyTorch."""
    call = _core.calls.VarlenStates(x, cu_seqlens, _core.checks.as_integer("state_len", state_len))
    _core.checks.varlen_states(call)
    return _backends.formulas.varlen_states(call)
