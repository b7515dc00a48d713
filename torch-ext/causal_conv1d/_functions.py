"""The convolution of whole sequences, and of new tokens after a cached state.

Eager decoding is bound by host time, so a plain eager call of the first two functions goes straight
to the backend. Every other call becomes a tuple of _core/calls.py, and goes to a runner in _run/.
"""

from typing import Any, Literal, SupportsIndex, overload

from torch import Tensor, is_grad_enabled

from ._backends import BACKENDS, formulas
from ._backends.boundaries import ids_of_rows
from ._core import checks, modes
from ._core.activations import activation_code
from ._core.calls import Conv, Prefill, Update, VarlenStates
from ._core.checks import ArgumentError, as_integer
from ._core.fusion import UNFUSED, Fusion
from ._core.modes import any_requires_grad, is_eager, mark_changed, may_be_checkpointed
from ._fusions import Gated, Residual, as_fusion
from ._ops import ops
from ._run import pool, sequences, state_buffer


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
    fuse: Fusion | None = ..., cu_seq_lens_q: Tensor | None = ...,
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
    fuse: Fusion | None = None,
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
            own states. Beside `seq_idx` it is not read, and states raise.
        dilation: the distance between taps.
        fuse: elementwise steps around the convolution, to run in the same kernel.
        cu_seq_lens_q: transformers' offsets, from 0 to B * L. They stand for a `seq_idx`, unless
            that or `cu_seqlens` is given, and take no states. transformers drops other keywords.

    Returns:
        The output, with the shape and dtype of `x`, or `(out, final_states)`. With `Gated` the
        output has a third of the channels, and with `Split` it is a tuple of parts.
    """
    code = activation_code(activation)
    if type(dilation) is not int:
        dilation = as_integer("dilation", dilation)
    if seq_idx is not None and cu_seqlens is not None:
        if return_final_states or initial_states is not None:
            raise ArgumentError(
                "seq_idx and cu_seqlens must not both be given with initial or final states: "
                "the first has a state for each row, and the second for each sequence"
            )
        cu_seqlens = None
    elif cu_seq_lens_q is not None and seq_idx is None and cu_seqlens is None:
        if return_final_states or initial_states is not None:
            raise ArgumentError("cu_seq_lens_q must not be given with states: pass cu_seqlens")
        checks.check_flat_offsets("cu_seq_lens_q", cu_seq_lens_q, x)
        seq_idx = ids_of_rows(cu_seq_lens_q, x)

    buffer = final_states_out if return_final_states else None
    if (
        (fuse is None and (not return_final_states or buffer is not None))
        and is_eager(x)
        and not (is_grad_enabled() and any_requires_grad(x, weight, bias, initial_states, buffer))
    ):
        if buffer is not None:
            state_buffer.refuse_second_run(buffer, initial_states)
        out = BACKENDS[x.device].plain_forward(
            x, weight, bias, seq_idx, cu_seqlens, initial_states, code, dilation, buffer
        )
        if buffer is None:
            return out
        mark_changed((buffer,))
        return out, buffer
    inputs = x, weight, bias, seq_idx, cu_seqlens, initial_states, code, dilation
    final_dtype = getattr(x, "dtype", None) if return_final_states and buffer is None else None
    fusion = UNFUSED if fuse is None else as_fusion(fuse)
    return sequences.run(Conv(*inputs, buffer, final_dtype, None, fusion))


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
    fuse: Fusion | None = None,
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
    if (
        (fuse is None and pad_slot_id is None and out is None)
        and is_eager(x)
        and not (is_grad_enabled() and any_requires_grad(x, conv_state, weight, bias))
        and not may_be_checkpointed()
    ):
        result = BACKENDS[x.device].plain_update(
            x, conv_state, weight, bias, cache_seqlens, conv_state_indices, code, dilation
        )
        mark_changed((conv_state,))
        return result
    pad_slot_id, outs, fuse = pool_options(pad_slot_id, out, fuse)
    ring, slots = cache_seqlens, conv_state_indices
    return pool.run(
        Update(x, conv_state, weight, bias, ring, slots, code, dilation, pad_slot_id, outs, fuse)
    )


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
    fuse: Fusion | None = None,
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
    code, dilation = activation_code(activation), as_integer("dilation", dilation)
    tensors = x, conv_state, weight, bias, cu_seqlens, conv_state_indices, has_initial_state
    pad_slot_id, outs, fuse = pool_options(pad_slot_id, out, fuse)
    return pool.run(Prefill(*tensors, code, dilation, pad_slot_id, outs, fuse))


def pool_options(pad_slot_id: Any, out: Any, fuse: Any) -> tuple[int, Any, Fusion]:
    """A call's `pad_slot_id`, `outs` and `fuse`. `outs` has a tensor for each part."""
    if type(pad_slot_id) is not int:
        pad_slot_id = -1 if pad_slot_id is None else as_integer("pad_slot_id", pad_slot_id)
    fusion = UNFUSED if fuse is None else as_fusion(fuse)
    if out is None or not fusion._has_parts:
        return pad_slot_id, None if out is None else (out,), fusion
    if not isinstance(out, (tuple, list)):
        raise TypeError(f"out must be a tuple of tensors with Split, got {type(out).__name__}")
    if not out:
        raise ArgumentError("out must have a tensor for each part, got none")
    return pad_slot_id, out, fusion


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: SupportsIndex) -> Tensor:
    """Returns each sequence's last `state_len` tokens, zero-filled on the left.

    Args:
        x: (T, D).
        cu_seqlens: (N + 1,) offsets that cut `x` into N sequences.

    Returns:
        (N, D, state_len), with channel stride 1.
    """
    call = VarlenStates(x, cu_seqlens, as_integer("state_len", state_len))
    mode = modes.mode_of(call)
    if mode == modes.DIRECT:
        return BACKENDS[x.device].varlen_states(*call)
    checks.varlen_states(call)
    if mode == modes.OP and not (is_grad_enabled() and x.requires_grad):
        return ops.conv_varlen_states.default(*call)
    return formulas.varlen_states(call)
