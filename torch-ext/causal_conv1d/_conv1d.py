"""Runs a depthwise `nn.Conv1d` on this kernel. Pickles of a model name `conv_forward`."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from ._backends import is_native
from ._core.checks import MAX_HISTORY, MAX_WIDTH
from ._core.modes import EAGER_TYPES, is_exporting, is_known, is_transformed
from ._functions import causal_conv1d_fn

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


def is_convertible(module: Any) -> bool:
    """A subclass may have its own `forward`, if that goes on to `nn.Conv1d`'s convolution."""
    if getattr(type(module), "_conv_forward", None) is not nn.Conv1d._conv_forward:
        return False
    forwards = (cls.forward for cls in type(module).__mro__ if issubclass(cls, nn.Conv1d))
    calls = (inspect.unwrap(forward).__code__.co_names for forward in forwards)
    return _is_causal(module) and all({"forward", "_conv_forward"} & {*names} for names in calls)


def conv_forward(conv: nn.Conv1d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dilation, history = conv.dilation[0], (weight.shape[2] - 1) * conv.dilation[0]
    is_padded = conv.padding == (history,)
    is_served = _is_causal(conv) and _suits_kernel(x, weight)
    if not (is_served and (is_padded or is_known(x.shape[2] > history))):
        return nn.Conv1d._conv_forward(conv, x, weight, bias)
    if torch.is_autocast_enabled(x.device.type):  # The kernel reads the weight in any dtype.
        x = x.to(torch.get_autocast_dtype(x.device.type))
    # The output takes the layout of `x`, and PyTorch's is always contiguous.
    if is_padded:
        states, x = None, nn.functional.pad(x, (0, history)).contiguous()
    else:
        states, x = x.contiguous().split_with_sizes((history, x.shape[2] - history), 2)
    return causal_conv1d_fn(x, weight.squeeze(1), bias, None, states, dilation=dilation)


def _is_causal(conv: nn.Conv1d) -> bool:
    """Asked at each call too, as code for streaming may change a module's padding."""
    history = (conv.kernel_size[0] - 1) * conv.dilation[0]
    is_padded = conv.padding == (history,) and conv.padding_mode == "zeros"
    return (
        conv.groups == conv.in_channels == conv.out_channels
        and conv.stride == (1,)
        and (is_padded or conv.padding in ((0,), "valid"))
        and (conv.kernel_size[0] <= MAX_WIDTH and history <= MAX_HISTORY)
    )


def _suits_kernel(x: Tensor, weight: Tensor) -> bool:
    """Whether a native kernel would run the call, and in less time than PyTorch."""
    is_plain = all(type(each) in EAGER_TYPES and each.dtype in _DTYPES for each in (x, weight))
    if not is_plain or x.dim() != 3 or is_exporting() or is_transformed():
        return False
    # oneDNN's forward is faster for a wide filter, once the input is worth its set-up.
    is_onednn = _HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32
    is_wide_inference = is_onednn and weight.shape[2] > 8 and not torch.is_grad_enabled()
    return is_native(x.device) and not (is_wide_inference and is_known(x.numel() > 2**16))
