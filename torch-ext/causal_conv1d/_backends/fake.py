"""The backend for tensors that hold no values. It only allocates."""

import torch
from torch import Tensor

from .._core.calls import Conv, PoolCall, VarlenStates
from .._core.results import new_states


def forward(call: Conv | PoolCall) -> Tensor:
    return torch.empty_like(call.x)


update = prefill = draft = forward


def backward(*_: object) -> None:
    """Its caller allocates the results."""


def varlen_states(call: VarlenStates) -> Tensor:
    return new_states(call.x, call.cu_seqlens.shape[0] - 1, call.state_len, call.x.dtype)
