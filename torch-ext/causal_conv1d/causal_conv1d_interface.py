"""The convolution of whole sequences, and of new tokens after a cached state.

Eager decoding is bound by host time, so each function tries the shortest way first: straight to
the backend, which checks the arguments.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, is_grad_enabled

from . import _checks, _formulas, _routes
from ._backends import BACKENDS
from ._checks import activation_code
from ._modes import any_requires_grad, is_plain, is_transformed, mark_changed
from ._no_gradient import run_without_gradient
from ._tensors import Inputs


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    dilation: int = 1,
) -> Any:
    """Convolves each channel with its own filter, looking only backwards in time.

    With history length H = (W - 1) * dilation:

        out[b, d, t] = activation(bias[d] + sum_k weight[d, k] * x[b, d, t - H + k * dilation])

    Args:
        x: (B, D, L), with any strides.
        weight: (D, W), oldest tap first.
        bias: (D,).
        seq_idx: (B, L) ids. A tap counts where its id is the output's. A negative id is padding.
        initial_states: (B, D, H), the inputs before `x`, oldest first. Zeros by default.
        return_final_states: whether to return the last H inputs too.
        final_states_out: where to put them. It may be `initial_states`.
        activation: None, "identity", "silu", "swish" or "relu".
        cu_seqlens: (N + 1,) offsets that cut the one row of `x` into N sequences, each with its
            own states. Ignored if `seq_idx` is given.
        dilation: the distance between taps.

    Returns:
        The output, with the shape and dtype of `x`, or `(out, final_states)`.
    """
    code = activation_code(activation)
    if seq_idx is not None:
        cu_seqlens = None
    if not return_final_states:
        final_states_out = None

    if not is_plain(x):
        route = _routes.under_transform if is_transformed() else _routes.as_op
    elif is_grad_enabled() and any_requires_grad(x, weight, bias, initial_states, final_states_out):
        route = _routes.with_autograd
    elif return_final_states and final_states_out is None:
        route = _routes.on_backend
    else:
        out = BACKENDS[x.device].forward(
            x, weight, bias, seq_idx, cu_seqlens, initial_states, final_states_out, code, dilation
        )
        if final_states_out is None:
            return out
        mark_changed((final_states_out,))
        return out, final_states_out

    inputs = Inputs(x, weight, bias, seq_idx, cu_seqlens, initial_states)
    return _routes.run(route, inputs, return_final_states, final_states_out, code, dilation)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    dilation: int = 1,
) -> Tensor:
    """Convolves new tokens after the inputs in `conv_state`, and moves them into it.

    It has no gradient. `weight`, `bias`, `activation` and `dilation` are as in `causal_conv1d_fn`.

    Args:
        x: (B, D) or (B, D, L).
        conv_state: (slots, D, S) with S >= H, changed in place. The latest inputs, newest last.
        cache_seqlens: (B,). Makes each slot a ring: token j goes to column
            `(cache_seqlens[b] + j) % S`.
        conv_state_indices: (B,), the slot of each row. A negative slot is padding, with output 0.

    Returns:
        The output, with the shape and dtype of `x`.
    """
    code = activation_code(activation)
    arguments = (x, conv_state, weight, bias, cache_seqlens, conv_state_indices, code, dilation)
    if not is_plain(x) or (is_grad_enabled() and any_requires_grad(x, conv_state, weight, bias)):
        return run_without_gradient("update", *arguments)
    out = BACKENDS[x.device].update(*arguments)
    mark_changed((conv_state,))
    return out


def causal_conv1d_prefill(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor,
    conv_state_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    dilation: int = 1,
) -> Tensor:
    """`causal_conv1d_update` for a ragged batch, at the speed of `causal_conv1d_fn`.

    Args:
        x: (1, D, T).
        cu_seqlens: (N + 1,) offsets that cut `x` into N sequences. An empty one leaves its slot
            alone, and columns past the last offset are padding.
        conv_state_indices: (N,), the slot of each sequence.
        has_initial_state: (N,). Where false, the slot counts as zeros.

    Returns:
        The output, with the shape and dtype of `x`.
    """
    code = activation_code(activation)
    indices = (cu_seqlens, conv_state_indices, has_initial_state)
    arguments = (x, conv_state, weight, bias, *indices, code, dilation)
    if not is_plain(x) or (is_grad_enabled() and any_requires_grad(x, conv_state, weight, bias)):
        return run_without_gradient("prefill", *arguments)
    out = BACKENDS[x.device].prefill(*arguments)
    mark_changed((conv_state,))
    return out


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
    code = activation_code(activation)
    inputs = Inputs(x, weight, bias, seq_idx, None, initial_states)
    return _routes.run(_routes.by_formula, inputs, return_final_states, final_states_out, code, 1)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_update` in plain PyTorch."""
    arguments = (x, conv_state, weight, bias, cache_seqlens, None, activation_code(activation), 1)
    _checks.update(*arguments)
    return _formulas.update(*arguments).to(x.dtype)
