"""The Triton backend, for a GPU that has no native library. Arguments are already checked.

What the kernels don't cover goes to the PyTorch backend, with a warning.
"""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from ..._core.calls import Backward, Conv, PoolCall, Update
from ..._core.modes import EAGER_TYPES, is_zero_tensor
from ..._core.results import Gradients
from ..._core.slow import warn_float64, warn_slow
from .. import formulas, pytorch
from ..boundaries import ids_of_rows, offsets_are_wrong, unpadded_lengths
from ..interface import Unavailable
from ..timeline import Batched, nan_where, select
from .conv import backward_kernel, forward_kernel
from .decode import update_kernel
from .plan import MAX_HISTORY, MAX_WIDTH, UPDATE_TILE, Plan, plan_for
from .tile import ALIGNMENT

_OLDEST_TRITON = (3, 6)
_MAX_SIZE = 2**30  # of an axis, as the kernels count steps in 32 bits
_MAX_STATE_COLUMNS = 32

varlen_states = pytorch.varlen_states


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


def _is_unsupported(call: Any, *others: Tensor | None, has_states: bool = False) -> bool:
    x, width = call.x, call.weight.shape[1]
    tensors = [value for value in (*call, *others) if isinstance(value, Tensor)]
    if any(tensor.dtype == torch.float64 for tensor in tensors):
        warn_float64(x.device)
        return True
    # Autograd may pass a gradient of zeros that has no memory for a kernel to read.
    if x.numel() == 0 or any(map(is_zero_tensor, tensors)):
        return True
    if width > MAX_WIDTH or (width - 1) * call.dilation > MAX_HISTORY:
        return _declines(x, f"a width over {MAX_WIDTH} or a history over {MAX_HISTORY}")
    if max(x.shape) > _MAX_SIZE:
        return _declines(x, f"an axis longer than {_MAX_SIZE}")
    if any(type(tensor) not in EAGER_TYPES or tensor.is_neg() for tensor in tensors):
        return _declines(x, "tensor subclasses and lazily negated tensors")
    is_varlen = has_states and call.cu_seqlens is not None and call.seq_idx is None
    return is_varlen and _declines(x, "cu_seqlens with states")


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _contiguous_states(states: Tensor | None) -> Tensor | None:
    return None if states is None or states.numel() == 0 else states.mT.contiguous()


def _small_inputs(conv: Conv) -> tuple[Tensor | None, ...]:
    """The weight, bias, ids and initial states, as the kernels take them."""
    ids, weight = conv.seq_idx, conv.weight
    if ids is None and conv.cu_seqlens is not None:
        # Wrong offsets make every output NaN through the weights, which saves a pass over them.
        is_wrong = offsets_are_wrong(conv.cu_seqlens, conv.x.shape[2])
        ids = torch.where(is_wrong, 0, ids_of_rows(conv.cu_seqlens, conv.x))
        weight = nan_where(is_wrong, weight)
    return *map(_contiguous, (weight, conv.bias, ids)), _contiguous_states(conv.initial_states)


def _plan(kernel: str, conv: Conv) -> Plan:
    channel_last = conv.x.stride(2) != 1
    return plan_for(kernel, channel_last, conv.weight.shape[1], conv.dilation, conv.activation)


def _in_layout(tensor: Tensor, plan: Plan, *, is_read: bool) -> Tensor:
    """`tensor`, or a temporary if its inner axis is not the plan's."""
    inner = 1 if plan.channel_last else 2
    if tensor.stride(inner) == 1 or tensor.shape[inner] == 1:
        return tensor
    temporary = tensor.new_empty(tensor.transpose(inner, 2).shape).transpose(inner, 2)
    return temporary.copy_(tensor) if is_read else temporary


@functools.cache
def _warp_size(device: torch.device) -> int:
    """`device` is the current one."""
    if triton.knobs.runtime.interpret:
        return 32
    return triton.runtime.driver.active.get_current_target().warp_size


def _chunks(x: Tensor, plan: Plan) -> int:
    return x.shape[0] * -(-x.shape[2] // plan.chunk_length)


def _launch(kernel: Any, plan: Plan, large: tuple[Tensor, ...], *small: Tensor | None) -> None:
    """`large` holds the tensors with the shape of `x`."""
    x = large[0]
    batch_size, channels, length = x.shape
    outer = 2 if plan.channel_last else 1
    sizes = channels if plan.channel_last else length
    arguments: list[Any] = []
    for tensor in large:
        batch_stride, pitch = tensor.stride(0) if batch_size > 1 else 0, tensor.stride(outer)
        arguments += tensor, batch_stride, pitch
        sizes |= batch_stride | pitch
    is_aligned = int(sizes % ALIGNMENT.value == 0)
    programs = _chunks(x, plan) * -(-channels // plan.channels)
    arguments += *small, channels, length, is_aligned, plan
    with torch.cuda.device_of(x):
        kernel[programs,](
            *arguments,
            ALIGNED=is_aligned if plan.channel_last else None,
            num_warps=plan.threads // _warp_size(x.device),
        )


def forward(conv: Conv, out: Tensor) -> None:
    has_states = conv.initial_states is not None or conv.final_states_out is not None
    if _is_unsupported(conv, has_states=has_states):
        return pytorch.forward(conv, out)
    plan = _plan("forward", conv)
    large = _in_layout(conv.x, plan, is_read=True), _in_layout(out, plan, is_read=False)
    _launch(forward_kernel, plan, large, *_small_inputs(conv))
    if conv.final_states_out is not None:
        conv.final_states_out.copy_(formulas.final_states(conv))
    out.copy_(large[1])  # Nothing, unless that is a temporary.


def backward(call: Backward, results: Gradients) -> None:
    conv, (dout,), dfinal = call.forward(), call.douts, call.dfinal_states
    dx, dweight, dbias, dinitial = results
    has_states = any(each is not None for each in (conv.initial_states, dfinal, dinitial))
    if _is_unsupported(conv, dout, dfinal, *results, has_states=has_states):
        return pytorch.backward(call, results)
    x, plan, lengths = conv.x, _plan("backward", conv), None
    if dfinal is not None and conv.seq_idx is not None:
        _, is_kept = Batched(conv.history(), conv.seq_idx).last_columns()
        dfinal, lengths = select(is_kept, dfinal), unpadded_lengths(conv.seq_idx).int()
    large = tuple(_in_layout(each, plan, is_read=each is not dx) for each in (x, dout, dx))
    # New states are contiguous, so `dinitial` is written in place.
    states = _contiguous_states(dfinal), _contiguous_states(dinitial)
    partials = x.new_empty((_chunks(x, plan), plan.width + 1, x.shape[1]), dtype=torch.float32)
    _launch(backward_kernel, plan, large, *_small_inputs(conv), lengths, *states, partials)
    dx.copy_(large[2])
    # Torch adds in a fixed order, which atomic additions would not.
    sums = partials.sum(0)
    dweight.copy_(sums[:-1].T)
    if dbias is not None:
        dbias.copy_(sums[-1])


def update(call: Update, out: Tensor) -> None:
    x, pool, weight, bias, cache_seqlens, slots, activation, dilation, *_ = call
    columns = pool.shape[2]
    if columns > _MAX_STATE_COLUMNS:
        _declines(x, f"a conv_state of over {_MAX_STATE_COLUMNS} columns")
    if columns > _MAX_STATE_COLUMNS or pool.numel() == 0 or _is_unsupported(call):
        return pytorch.update(call, out)
    batch_size, channels, length = (*x.shape, 1)[:3]
    block, threads = UPDATE_TILE
    with torch.cuda.device_of(x):
        update_kernel[batch_size * -(-channels // block),](
            *(x, *x.stride(), 0)[:4],
            *(out, *out.stride(), 0)[:4],
            *(pool, *pool.stride()),
            *(_contiguous(tensor) for tensor in (weight, bias, cache_seqlens, slots)),
            *(pool.shape[0], channels, length),
            *(columns, 1 << (columns - 1).bit_length(), block),
            *(weight.shape[1], dilation, activation),
            num_warps=threads // _warp_size(x.device),
        )


def prefill(call: PoolCall, out: Tensor) -> None:
    _declines(call.x, f"causal_conv1d_{type(call).__name__.lower()}")
    pytorch.prefill(call, out)


draft = prefill
