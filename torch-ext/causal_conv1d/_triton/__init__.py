"""The Triton backend, for a GPU that has no native library. Arguments are already checked.

What the kernels don't cover goes to the PyTorch backend, with a warning.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from .. import _pytorch
from .._modes import PLAIN_TYPES
from .._native import Unavailable
from .._tensors import Inputs
from .._timeline import Rows, ids_of_tokens
from .._warnings import warn_slow
from .conv import backward_kernel, forward_kernel
from .decode import update_kernel
from .plan import MAX_HISTORY, MAX_WIDTH, UPDATE_TILE, Plan, plan_for
from .tile import ALIGNMENT

_OLDEST_TRITON = (3, 6)
_MAX_SIZE = 2**30  # of an axis, as the kernels count steps in 32 bits
_MAX_STATE_COLUMNS = 32

varlen_states = _pytorch.varlen_states


def check_device(device: torch.device) -> None:
    """Raises Unavailable unless the kernels can run on `device`."""
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < _OLDEST_TRITON:
        raise Unavailable(f"Triton {triton.__version__} is too old (install 3.6 or later)")
    if triton.knobs.runtime.interpret:
        return
    try:
        # The driver builds a small C module at its first use.
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        raise Unavailable(
            f"Triton does not start: {error} (it needs a C compiler and Python's headers)"
        ) from error


def _declines(x: Tensor, option: str) -> bool:
    """Warns, and returns true."""
    reason = f"its Triton kernels don't cover {option} (install it with its native library)"
    warn_slow(x.device, "pytorch", reason)
    return True


def _is_rare(arguments: tuple[Any, ...], weight: Tensor, dilation: int) -> bool:
    x, width = arguments[0], weight.shape[1]
    if x.numel() == 0:
        return True
    if width > MAX_WIDTH or (width - 1) * dilation > MAX_HISTORY:
        return _declines(x, f"a width over {MAX_WIDTH} or a history over {MAX_HISTORY}")
    if max(x.shape) > _MAX_SIZE:
        return _declines(x, f"an axis longer than {_MAX_SIZE}")
    for tensor in arguments:
        if isinstance(tensor, Tensor) and (type(tensor) not in PLAIN_TYPES or tensor.is_neg()):
            return _declines(x, "tensor subclasses and lazily negated tensors")
    return False


def _is_rare_conv(arguments: tuple[Any, ...], *states: Tensor | None) -> bool:
    x, weight, _, seq_idx, cu_seqlens, _ = arguments[:6]
    is_ragged = cu_seqlens is not None and seq_idx is None
    if is_ragged and any(tensor is not None for tensor in states):
        return _declines(x, "cu_seqlens with states")
    return _is_rare(arguments, weight, arguments[-1])


def _is_rare_update(arguments: tuple[Any, ...]) -> bool:
    x, pool, weight = arguments[:3]
    if pool.shape[2] > _MAX_STATE_COLUMNS:
        return _declines(x, f"a conv_state of over {_MAX_STATE_COLUMNS} columns")
    return pool.numel() == 0 or _is_rare(arguments, weight, arguments[-1])


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _dense_states(states: Tensor | None) -> Tensor | None:
    return None if states is None or states.numel() == 0 else states.mT.contiguous()


def _small_inputs(inputs: Inputs) -> tuple[Tensor | None, ...]:
    """The weight, bias, ids and initial states, as the kernels take them."""
    x, weight, bias, seq_idx, cu_seqlens, initial_states = inputs
    if seq_idx is None and cu_seqlens is not None:
        seq_idx = ids_of_tokens(cu_seqlens, x.shape[2])
    return _dense(weight), _dense(bias), _dense(seq_idx), _dense_states(initial_states)


def _plan(kernel: str, inputs: Inputs, activation: int, dilation: int) -> Plan:
    channel_last = inputs.x.stride(2) != 1
    return plan_for(kernel, channel_last, inputs.weight.shape[1], dilation, activation)


def _in_layout(tensor: Tensor, plan: Plan, *, is_read: bool) -> Tensor:
    """`tensor`, or a stand-in if its inner axis is not the plan's."""
    inner = 1 if plan.channel_last else 2
    if tensor.stride(inner) == 1 or tensor.shape[inner] == 1:
        return tensor
    stand_in = tensor.new_empty(tensor.transpose(inner, 2).shape).transpose(inner, 2)
    return stand_in.copy_(tensor) if is_read else stand_in


@functools.cache
def _warp_size(device: torch.device) -> int:
    """`device` is the current one."""
    if triton.knobs.runtime.interpret:
        return 32
    return triton.runtime.driver.active.get_current_target().warp_size


def _strips(x: Tensor, plan: Plan) -> int:
    return x.shape[0] * -(-x.shape[2] // plan.span)


def _launch(kernel: Any, plan: Plan, large: tuple[Tensor, ...], *small: Tensor | None) -> None:
    """`large` holds the tensors with the shape of `x`."""
    x = large[0]
    rows, channels, length = x.shape
    outer = 2 if plan.channel_last else 1
    sizes = channels if plan.channel_last else length
    arguments: list[Any] = []
    for tensor in large:
        row, pitch = tensor.stride(0) if rows > 1 else 0, tensor.stride(outer)
        arguments += tensor, row, pitch
        sizes |= row | pitch
    is_aligned = int(sizes % ALIGNMENT.value == 0)
    programs = _strips(x, plan) * -(-channels // plan.channels)
    arguments += *small, channels, length, is_aligned, plan
    with torch.cuda.device_of(x):
        kernel[programs,](
            *arguments,
            ALIGNED=is_aligned if plan.channel_last else None,
            num_warps=plan.threads // _warp_size(x.device),
        )


def _ending(inputs: Inputs, history: int) -> tuple[Rows, Tensor]:
    """The timeline and tokens of the last steps, on which the final states depend."""
    begin = max(inputs.x.shape[2] - history, 0)
    seq_idx = None if inputs.seq_idx is None else inputs.seq_idx[:, begin:]
    return Rows(history, seq_idx), inputs.x[..., begin:]


def forward(*arguments: Any) -> Tensor:
    inputs = Inputs(*arguments[:6])
    final_states_out, activation, dilation = arguments[6:]
    if _is_rare_conv(arguments, inputs.initial_states, final_states_out):
        return _pytorch.forward(*arguments)
    plan = _plan("forward", inputs, activation, dilation)
    out = torch.empty_like(inputs.x)
    large = _in_layout(inputs.x, plan, is_read=True), _in_layout(out, plan, is_read=False)
    _launch(forward_kernel, plan, large, *_small_inputs(inputs))
    if final_states_out is not None:
        timeline, tokens = _ending(inputs, plan.history)
        initial = None if inputs.initial_states is None else inputs.initial_states.float()
        final_states_out.copy_(timeline.last_states(timeline.join(initial, tokens.float())))
    return out if large[1] is out else out.copy_(large[1])


def backward(*arguments: Any) -> None:
    inputs = Inputs(*arguments[:6])
    dout, dfinal, dx, dweight, dbias, dinitial, activation, dilation = arguments[6:]
    if _is_rare_conv(arguments, inputs.initial_states, dfinal, dinitial):
        return _pytorch.backward(*arguments)
    x = inputs.x
    plan = _plan("backward", inputs, activation, dilation)
    if dfinal is not None and inputs.seq_idx is not None:
        # Keeps the columns that the final state holds.
        dfinal = _ending(inputs, plan.history)[0].kept(dfinal)
    large = (
        _in_layout(x, plan, is_read=True),
        _in_layout(dout, plan, is_read=True),
        _in_layout(dx, plan, is_read=False),
    )
    # New states are dense, so `dinitial` is written in place.
    states = _dense_states(dfinal), _dense_states(dinitial)
    partials = x.new_empty((_strips(x, plan), plan.width + 1, x.shape[1]), dtype=torch.float32)
    _launch(backward_kernel, plan, large, *_small_inputs(inputs), *states, partials)
    if large[2] is not dx:
        dx.copy_(large[2])
    # Torch adds in a fixed order, which atomic additions would not.
    sums = partials.sum(0)
    dweight.copy_(sums[:-1].T)
    if dbias is not None:
        dbias.copy_(sums[-1])


def update(*arguments: Any) -> Tensor:
    x, pool, weight, bias, cache_seqlens, slots, activation, dilation = arguments
    if _is_rare_update(arguments):
        return _pytorch.update(*arguments)
    columns = pool.shape[2]
    out = torch.empty_like(x)
    rows, channels, length = (*x.shape, 1)[:3]
    block, threads = UPDATE_TILE
    with torch.cuda.device_of(x):
        update_kernel[rows * -(-channels // block),](
            *(x, *x.stride(), 0)[:4],
            *(out, *out.stride(), 0)[:4],
            *(pool, *pool.stride()),
            *(_dense(tensor) for tensor in (weight, bias, cache_seqlens, slots)),
            *(pool.shape[0], channels, length),
            *(columns, 1 << (columns - 1).bit_length(), block),
            *(weight.shape[1], dilation, activation),
            num_warps=threads // _warp_size(x.device),
        )
    return out


def prefill(x: Tensor, *arguments: Any) -> Tensor:
    _declines(x, "causal_conv1d_prefill")
    return _pytorch.prefill(x, *arguments)
