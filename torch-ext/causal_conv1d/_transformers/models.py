"""Makes a loaded model use this kernel, by giving each block that convolves a subclass."""

from __future__ import annotations

import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from .._checks import ArgumentError
from . import methods, packing


def use_in(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """Makes a transformers model run its causal convolutions on this kernel, on any device.

    It changes no parameter, no other kernel and no other model. A second call changes nothing.

    Returns:
        The name of each module that now uses this kernel, with the functions replaced in it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modules = dict(model.named_modules())
    subclasses = {cls: _with_kernel(cls) for cls in set(map(type, modules.values()))}
    blocks = {
        name: module
        for name, module in modules.items()
        if hasattr(subclasses[type(module)], "_replaced_convolutions")
    }
    if not blocks:
        raise ArgumentError(
            f"model has nothing to replace: no module of this {type(model).__name__} calls "
            "transformers' causal_conv1d_forward, causal_conv1d_fn or causal_conv1d_update"
        )
    for name, block in blocks.items():
        _check_unwrapped(name, block)
    for name, block in blocks.items():
        _change_class(block, subclasses[type(block)])
        backbone = _backbone(modules, name)
        if backbone is not None:
            _mark_sequences(backbone, block)
    return {name: block._replaced_convolutions for name, block in blocks.items()}


def _with_kernel(cls: type) -> type:
    """Returns `cls` itself if it has nothing to replace, or nothing more."""
    if hasattr(cls, "_replaced_convolutions"):
        return cls
    members = {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
    callers = tuple(
        (name, member)
        for name, member in members.items()
        if isinstance(member, FunctionType) and methods.replaceable(member)
    )
    return _subclass(cls, callers) if callers else cls


@functools.cache
def _subclass(cls: type, callers: tuple[tuple[str, FunctionType], ...]) -> type:
    """It has the name of `cls`, by which transformers and accelerate find some modules."""

    def reduce(block: nn.Module, protocol: int) -> Any:
        is_subclassed_again = "_replaced_convolutions" not in vars(type(block))
        return _new_block, (type(block) if is_subclassed_again else cls,), block.__getstate__()

    members = {name: methods.redirected(method) for name, method in callers}
    members |= {
        "__module__": cls.__module__,
        "__reduce_ex__": reduce,  # By its name, pickle would find `cls`.
        "_replaced_convolutions": sum((methods.replaceable(method) for _, method in callers), ()),
    }
    return type(cls.__name__, (cls,), members)


def _new_block(cls: type) -> Any:
    return object.__new__(_with_kernel(cls))


def _check_unwrapped(name: str, block: nn.Module) -> None:
    """A wrapper on the instance would go on calling the old class's forward."""
    own = vars(block)
    forward = own.get("_old_forward", own.get("forward"))  # accelerate's wrapper calls the first.
    is_wrapped = forward is not None and not isinstance(forward, MethodType)
    if is_wrapped and not hasattr(block, "_replaced_convolutions"):
        raise ArgumentError(
            f"model has a wrapper around the forward of {name!r}, which would keep the old "
            "convolution: call use_in before you wrap or compile that method"
        )


def _change_class(block: nn.Module, subclass: Any) -> None:
    # accelerate and `kernels` may have bound the old class's forward to the instance.
    old_forward = MethodType(type(block).forward, block)
    for name in ("forward", "_old_forward"):
        if vars(block).get(name) == old_forward:
            setattr(block, name, MethodType(subclass.forward, block))
    block.__class__ = subclass


def _backbone(modules: dict[str, nn.Module], name: str) -> nn.Module | None:
    """The innermost transformers model around a block, which hands its keywords to the layers."""
    while name:
        name = name.rpartition(".")[0]
        if hasattr(type(modules[name]), "base_model_prefix"):
            return modules[name]
    return None


def _mark_sequences(backbone: nn.Module, block: nn.Module) -> None:
    hooks = backbone._forward_pre_hooks.values()
    if any(isinstance(hook, packing.MarkSequences) for hook in hooks):
        return
    # In an older transformers, LFM2's block takes `seq_idx` and no other keyword.
    takes_ids = "seq_idx" in inspect.signature(type(block).forward).parameters
    hook = packing.MarkSequences(backbone, "seq_idx" if takes_ids else packing.DERIVED_IDS)
    backbone.register_forward_pre_hook(hook, with_kwargs=True)
