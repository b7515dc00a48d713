"""Tells a plain eager call from one that PyTorch traces or transforms.

Torch has no public way to ask most of this, so its private functions are gathered here.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

any_requires_grad = torch._C._any_requires_grad  # type: ignore[attr-defined]
# Takes a tuple of tensors. Kernels write through pointers, which autograd cannot see.
mark_changed = torch._C._increment_version


def is_plain(x: object) -> bool:
    """Whether `x` holds real values and nothing watches the call, so no op need stand for it."""
    return not (
        is_dynamo_compiling()
        or type(x) not in PLAIN_TYPES
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
    )


def address_of(tensor: torch.Tensor) -> int:
    """Where a tensor's first element lies, or 0 if it is empty, traced or has no memory."""
    if is_dynamo_compiling() or type(tensor) not in PLAIN_TYPES or is_transformed():
        return 0
    return tensor.data_ptr() if torch._C._has_storage(tensor) else 0


def is_freed(tensor: torch.Tensor) -> bool:
    """Whether a tensor has elements and an empty storage, as sharded parameters do between uses."""
    return (
        is_plain(tensor)
        and (tensor.is_cuda or tensor.is_cpu)
        and torch._C._has_storage(tensor)
        and tensor.untyped_storage().nbytes() == 0
        and tensor.numel() > 0
        and not tensor._is_zerotensor()
    )


def is_sealed_view(tensor: torch.Tensor) -> bool:
    """Whether autograd refuses a write through a view, as it does after unbind or no_grad."""
    if is_dynamo_compiling() or tensor._base is None:
        return False
    autograd: Any = torch._C._autograd
    return autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is active. They see only through PyTorch's own ops."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_batched_gradient(dout: torch.Tensor, dfinal: torch.Tensor | None) -> bool:
    """Whether a backward runs under `is_grads_batched`, which uses an older kind of vmap."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    return not is_dynamo_compiling() and (
        is_batched(dout) or (dfinal is not None and is_batched(dfinal))
    )
