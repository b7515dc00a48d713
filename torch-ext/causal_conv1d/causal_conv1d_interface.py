"""The Dao-AILab package's module of this name."""

from typing import Any

from torch import Tensor

from . import _backends, _core, _functions, _run

causal_conv1d_fn = _functions.causal_conv1d_fn
causal_conv1d_prefill = _functions.causal_conv1d_prefill
causal_conv1d_update = _functions.causal_conv1d_update


class CausalConv1dFn:
    """For callers that use the Dao-AILab package's autograd function directly."""

    apply = staticmethod(causal_conv1d_fn)


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    """`causal_conv1d_fn` in plain PyTorch. Mind the different order of the arguments."""
    code = _core.activations.activation_code(activation)
    buffer = final_states_out if return_final_states else None
    final_dtype = getattr(x, "dtype", None) if return_final_states and buffer is None else None
    inputs = x, weight, bias, seq_idx, None, initial_states, code, 1
    conv = _core.calls.Conv(*inputs, buffer, final_dtype, None, _core.fusion.UNFUSED)
    return _run.sequences.run_along(_run.sequences.by_formula, conv)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_update` in plain PyTorch."""
    code = _core.activations.activation_code(activation)
    tensors = x, conv_state, weight, bias, cache_seqlens, None
    call = _core.calls.Update(*tensors, code, 1, fuse=_core.fusion.UNFUSED)
    _core.kinds.check(call)
    return _backends.pool_formulas.update(call).to(x.dtype)
