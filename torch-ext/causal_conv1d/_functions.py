"""The convolution of whole sequences, and of new tokens after a cached state.

Eager decoding is bound by host time, so each function tries the shortest way first: straight to
the backend, which checks the arguments.
"""

from __future__ import annotations

from typing import Any, Literal, SupportsIndex, overload

from torch import Tensor, is_grad_enabled

from . import _checks
from ._arguments import Conv, VarlenStates
from ._backends import BACKENDS, formulas
from ._backends.timeline import ids_of_rows
from ._checks import activation_code, as_integer
from ._fusions import Gated, Residual, Split
from ._ops import ops
from ._torch import dispatch, fused, pool, state_buffer
from ._torch.modes import (
    any_requires_grad,
    is_eager,
    is_exporting_onnx,
    is_transformed,
    mark_changed,
)
from ._torch.no_gradient import run_without_gradient


# fmt: off
@overload
def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None = ..., seq_idx: Tensor | None = ...,
    initial_states: Tensor | None = ..., return_final_states: Literal[False] = ...,
    final_states_out: Tensor | None = ..., activation: str | None = ...,
    *, cu_seqlens: Tensor | None = ..., dilation: SupportsIndex = ...,
    fuse: Gated | Residual | None = ..., cu_seq_lens_q: Tensor | None = ...,
) -> Tensor: ...
@overload
def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None = ..., seq_idx: Tensor | None = ...,
    initial_states: Tensor | None = ..., return_final_states: Literal[True] = ...,
    final_states_out: Tensor | None = ..., activation: str | None = ...,
    *, cu_seqlens: Tensor | None = ..., dilation: SupportsIndex = ...,
    fuse: Gated | Residual | None = ..., cu_seq_lens_q: Tensor | None = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None = ..., seq_idx: Tensor | None = ...,
    initial_states: Tensor | None = ..., return_final_states: bool = ...,
    final_states_out: Tensor | None = ..., activation: str | None = ...,
    *, cu_seqlens: Tensor | None = ..., dilation: SupportsIndex = ...,
    fuse: Gated | Residual | None = ..., cu_seq_lens_q: Tensor | None = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...
@overload
def causal_conv1d_fn(
    x: Tensor, weight: Tensor, bias: Tensor | None = ..., seq_idx: Tensor | None = ...,
    initial_states: Tensor | None = ..., return_final_states: bool = ...,
    final_states_out: Tensor | None = ..., activation: str | None = ...,
    *, cu_seqlens: Tensor | None = ..., dilation: SupportsIndex = ...,
    fuse: Gated | Residual | Split | None, cu_seq_lens_q: Tensor | None = ...,
) -> Any: ...
# fmt: on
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
    dilation: SupportsIndex = 1,
    fuse: Gated | Residual | Split | None = None,
    cu_seq_lens_q: Tensor | None = None,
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
        cu_seqlens: (N + 1,) offsets that cut `x`, with B = 1, into N sequences, each with its
            own states. Ignored if `seq_idx` is given.
        dilation: the distance between taps.
        fuse: elementwise steps around the convolution, to run in the same kernel.
        cu_seq_lens_q: transformers' offsets, from 0 to B * L. They stand for a `seq_idx`, unless
            that or `cu_seqlens` is given. transformers drops a keyword that isn't named here.

    Returns:
        The output, with the shape and dtype of `x`, or `(out, final_states)`. With `Gated` the
        output has a third of the channels, and with `Split` it is a tuple of parts.
    """
    code = activation_code(activation)
    if type(dilation) is not int:
        dilation = as_integer("dilation", dilation)
    if seq_idx is not None:
        cu_seqlens = None
    elif cu_seq_lens_q is not None and cu_seqlens is None:
        _checks.check_flat_offsets("cu_seq_lens_q", cu_seq_lens_q, x)
        seq_idx = ids_of_rows(cu_seq_lens_q, x)
    if not return_final_states:
        final_states_out = None
    if fuse is not None:
        conv = Conv(x, weight, bias, seq_idx, cu_seqlens, initial_states, code, dilation)
        return fused.convolve(conv, fuse, return_final_states, final_states_out)

    if not is_eager(x):
        path = dispatch.for_tracer()
    elif is_grad_enabled() and any_requires_grad(x, weight, bias, initial_states, final_states_out):
        path = dispatch.with_autograd
    elif return_final_states and final_states_out is None:
        conv = Conv(x, weight, bias, seq_idx, cu_seqlens, initial_states, code, dilation)
        return BACKENDS[x.device].conv(conv, x.dtype)
    else:
        if final_states_out is not None and initial_states is not None:
            state_buffer.refuse_second_run(final_states_out, initial_states)
        out = BACKENDS[x.device].forward(
            x, weight, bias, seq_idx, cu_seqlens, initial_states, final_states_out, code, dilation
        )
        if final_states_out is None:
            return out
        mark_changed((final_states_out,))
        return out, final_states_out

    conv = Conv(x, weight, bias, seq_idx, cu_seqlens, initial_states, code, dilation)
    return dispatch.run(path, conv, return_final_states, final_states_out)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    *,
    dilation: SupportsIndex = 1,
    fuse: Gated | Residual | Split | None = None,
    pad_slot_id: SupportsIndex | None = None,
    out: Tensor | tuple[Tensor, ...] | None = None,
) -> Any:
    """Convolves new tokens after the inputs in `conv_state`, and moves them into it.

    It has no gradient. The filter's arguments and `fuse` are as in `causal_conv1d_fn`.

    Args:
        x: (B, D) or (B, D, L).
        conv_state: (slots, D, S) with S >= H, changed in place. The latest inputs, newest last.
        cache_seqlens: (B,). Makes each slot a ring: token j goes to column
            `(cache_seqlens[b] + j) % S`.
        conv_state_indices: (B,), each sequence's slot. A negative slot is padding, with output 0.
        pad_slot_id: one more slot that is padding.
        out: where to put the output. Its padding is left as it is. It may be `x`, except with
            `Gated` or `Split`. With `Split` it is a tuple.

    Returns:
        The output, with the shape and dtype of `x`.
    """
    code = activation_code(activation)
    if type(dilation) is not int:
        dilation = as_integer("dilation", dilation)
    arguments = (x, conv_state, weight, bias, cache_seqlens, conv_state_indices, code, dilation)
    if fuse is not None or pad_slot_id is not None or out is not None:
        return pool.run("update", arguments, fuse, pad_slot_id, out)
    if not is_eager(x) or (is_grad_enabled() and any_requires_grad(x, conv_state, weight, bias)):
        return run_without_gradient("update", *arguments)
    result = BACKENDS[x.device].update(*arguments)
    mark_changed((conv_state,))
    return result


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
    dilation: SupportsIndex = 1,
    fuse: Gated | Residual | Split | None = None,
    pad_slot_id: SupportsIndex | None = None,
    out: Tensor | tuple[Tensor, ...] | None = None,
) -> Any:
    """`causal_conv1d_update` for a varlen batch, at the speed of `causal_conv1d_fn`.

    Args:
        x: (1, D, T).
        cu_seqlens: (N + 1,) offsets that cut `x` into N sequences. An empty one leaves its slot
            alone, and columns past the last offset are padding.
        conv_state_indices: (N,), the slot of each sequence.
        has_initial_state: (N,). Where false, the slot counts as zeros.
        out: as in `causal_conv1d_update`, but never `x`.

    Returns:
        The output, with the shape and dtype of `x`.
    """
    code = activation_code(activation)
    if type(dilation) is not int:
        dilation = as_integer("dilation", dilation)
    indices = (cu_seqlens, conv_state_indices, has_initial_state)
    arguments = (x, conv_state, weight, bias, *indices, code, dilation)
    return pool.run("prefill", arguments, fuse, pad_slot_id, out)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: SupportsIndex) -> Tensor:
    """Returns each sequence's last `state_len` tokens, zero-filled on the left.

    Args:
        x: (T, D).
        cu_seqlens: (N + 1,) offsets that cut `x` into N sequences.

    Returns:
        (N, D, state_len), with channel stride 1.
    """
    if type(state_len) is not int:
        state_len = as_integer("state_len", state_len)
    needs_gradient = is_grad_enabled() and getattr(x, "requires_grad", False)
    if is_eager(x) and not needs_gradient:
        return BACKENDS[x.device].varlen_states(x, cu_seqlens, state_len)
    call = VarlenStates(x, cu_seqlens, state_len)
    _checks.varlen_states(call)
    if needs_gradient or is_transformed() or is_exporting_onnx():
        return formulas.varlen_states(call)
    return ops.conv_varlen_states.default(*call)
