"""The low-level calls of the Dao-AILab package, for callers with their own autograd function."""

import torch
from torch import Tensor

from . import _core, _functions, _run


# fmt: off
def causal_conv1d_fwd_function(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None,
    initial_states: Tensor | None, final_states_out: Tensor | None, silu_activation: bool,
) -> Tensor:
    """Returns the output, and fills `final_states_out` if it is given."""
    activation, fills = "silu" if silu_activation else None, final_states_out is not None
    result = _functions.causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, fills, final_states_out, activation
    )
    return result[0] if fills else result


@torch.no_grad()
def causal_conv1d_bwd_function(
    x: Tensor, weight: Tensor, bias: Tensor | None, dout: Tensor, seq_idx: Tensor | None,
    initial_states: Tensor | None, dfinal_states: Tensor | None, dx: Tensor | None,
    return_dinitial_states: bool, silu_activation: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Returns `(dx, dweight, dbias, dinitial_states)`. A given `dx` is written in place."""
    inputs = x, weight, bias, seq_idx, None, initial_states, _code(silu_activation), 1
    own = [dout], dfinal_states, bool(return_dinitial_states), dx, _core.fusion.UNFUSED
    results = _run.autograd.gradients(_core.calls.Backward(*inputs, *own))
    if dx is not None and _core.modes.is_eager(dx):
        _core.modes.mark_changed((dx,))
    return results


def causal_conv1d_update_function(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, silu_activation: bool,
    cache_seqlens: Tensor | None, conv_state_indices: Tensor | None,
) -> Tensor:
    """Returns the output, and changes `conv_state` in place."""
    activation = "silu" if silu_activation else None
    return _functions.causal_conv1d_update(
        x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices
    )


def _code(silu_activation: bool) -> int:
    return _core.activations.SILU if silu_activation else _core.activations.IDENTITY


_fill = torch.inference_mode()(Tensor.copy_)  # The target may be an inference tensor.


# Despite their names these are public: megatron-core imports them. They fill the caller's tensors.
@torch.no_grad()
def _causal_conv1d_fwd_cpp(
    x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None,
    initial_states: Tensor | None, out: Tensor, final_states_out: Tensor | None,
    silu_activation: bool,
) -> None:
    inputs = x, weight, bias, seq_idx, None, initial_states, _code(silu_activation), 1
    options = final_states_out, None, [out], _core.fusion.UNFUSED
    _run.sequences.run(_core.calls.Conv(*inputs, *options))


@torch.no_grad()
def _causal_conv1d_bwd_cpp(
    x: Tensor, weight: Tensor, bias: Tensor | None, dout: Tensor, seq_idx: Tensor | None,
    initial_states: Tensor | None, dfinal_states: Tensor | None, dx: Tensor, dweight: Tensor,
    dbias: Tensor | None, dinitial_states: Tensor | None, silu_activation: bool,
) -> None:
    inputs = x, weight, bias, seq_idx, None, initial_states, 0, 1
    call = _core.calls.Backward(*inputs, [dout], dfinal_states, False, dx, _core.fusion.UNFUSED)
    states_shape = _core.checks.states_shape(call)
    targets = {"dweight": dweight, "dbias": dbias, "dinitial_states": dinitial_states}
    for (name, to), shape in zip(targets.items(), (weight.shape, weight.shape[:1], states_shape)):
        _core.checks.check_tensor(name, to, shape, x, optional=name != "dweight", written=True)
    _core.checks.check_overlap([*zip(type(call)._fields, call), *targets.items()], list(targets))
    # A gradient has its parameter's dtype, and these must not be rounded to 16 bits on the way.
    bias = weight.new_zeros(weight.shape[0]) if bias is None else bias
    weight, bias = _core.results.widened(weight), _core.results.widened(bias)
    _, *gradients = causal_conv1d_bwd_function(
        x, weight, bias, dout, seq_idx, initial_states, dfinal_states, dx,
        dinitial_states is not None, silu_activation,
    )
    for target, gradient in zip(targets.values(), gradients):
        if target is not None and gradient is not None:
            _fill(target, gradient)


@torch.no_grad()
def _causal_conv1d_update_cpp(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor,
    silu_activation: bool, cache_seqlens: Tensor | None, conv_state_indices: Tensor | None,
) -> None:
    tensors = x, conv_state, weight, bias
    indices = cache_seqlens, conv_state_indices
    _core.kinds.check(_core.calls.Update(*tensors, *indices, 0, 1, -1, [out], _core.fusion.UNFUSED))
    # By a copy, as `out=` would leave the padding as it is, and not 0.
    _fill(out, causal_conv1d_update_function(*tensors, silu_activation, *indices))
# fmt: on
