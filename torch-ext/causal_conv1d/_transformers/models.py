"""Makes a loaded model use this kernel, by giving its blocks and its backbone subclasses."""

import functools
import inspect
import sys
from types import MethodType
from typing import Any

from torch import nn

from .. import _conv1d
from .._core.checks import ArgumentError
from . import packing
from .backbones import WITHOUT_KEYWORDS, Backbone, is_older_than
from .blocks import FUNCTIONS, Block, file_of


def use_in(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """Makes a model run on this kernel, and keep the samples of a packed batch apart.

    It changes no parameter, no other kernel and no other model. A second call changes nothing.

    Returns:
        The name of each module that now uses this kernel, with the functions replaced in it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    modules: dict[str, Any] = dict(model.named_modules())
    listed = {name: each for name, module in modules.items() if (each := _function_of(module))}
    blocks = {n: f for n, f in listed.items() if f == FUNCTIONS[2] or file_of(type(modules[n]), f)}
    own = (name for name in modules if not listed.keys() & _around(name))  # Blocks call no Conv1d.
    convs = [name for name in own if _conv1d.is_convertible(modules[name])]
    backbones = _backbones(modules, blocks, convs)
    if (blocks or backbones) and is_older_than(5, 25):  # The first with causal_conv1d_forward.
        version = sys.modules["transformers"].__version__
        raise ArgumentError(f"use_in needs transformers 5.25 or later, got {version}")
    if not (blocks or convs):
        raise ArgumentError(
            f"model has nothing to replace: no module of this {type(model).__name__} is a causal "
            "depthwise nn.Conv1d, or calls transformers' causal_conv1d_forward or causal_conv1d_fn"
        )
    for name in (*blocks, *backbones):
        _check_unwrapped(name, modules[name])

    for conv in (modules[name] for name in convs):  # Parametrizations and FSDP swap its class.
        vars(conv).setdefault("_conv_forward", functools.partial(_conv1d.conv_forward, conv))
    for name, function in blocks.items():
        _change_class(modules[name], Block, function)
        for child in modules[name].children():
            if any(isinstance(part, nn.Conv1d) for part in child.modules()):
                setattr(child, packing.BUILD, __package__)
        for layer in _around(name):
            if isinstance(modules[layer.rpartition(".")[0]], nn.ModuleList):
                packing.ride_in_mask(modules[layer])
    for name, held in backbones.items():
        _change_class(modules[name], Backbone)
        modules[name]._convolving_blocks = tuple(held)
    served = (name for name in blocks if not hasattr(modules[name], "_kernel_repo"))
    replaced = {name: modules[name]._causal_conv1d.replaced for name in served}
    replaced |= dict.fromkeys(convs, "Conv1d._conv_forward")
    return {name: (each,) for name, each in replaced.items() if each}


def _function_of(module: nn.Module) -> str | None:
    """What a module convolves with, among the functions that it lists for `kernels`."""
    return next((n for n in FUNCTIONS if n in vars(module).get("_kernel_funcs", ())), None)


def _around(name: str) -> list[str]:
    """The modules that hold `name`, innermost first."""
    path = name.split(".") if name else []
    return [".".join(path[:end]) for end in reversed(range(len(path)))]


def _backbones(modules: dict[str, Any], blocks: Any, convs: list[str]) -> dict[str, list[Any]]:
    """The models that look for packed samples, and their blocks. One with none refuses them."""
    models = {name: m for name, m in modules.items() if hasattr(type(m), "base_model_prefix")}
    backbones: dict[str, list[Any]] = {}
    for name in blocks:  # Its innermost model, and any outer one that would lose a batch's marks.
        for depth, outer in enumerate(n for n in _around(name) if n in models):
            code = inspect.unwrap(type(models[outer]).forward).__code__
            drops_keywords = models[outer].config.model_type in WITHOUT_KEYWORDS
            if depth == 0 or drops_keywords or "create_causal_mask" in code.co_names:
                backbones.setdefault(outer, []).append(modules[name])
    # No boundaries reach an `nn.Conv1d`, and a language model beside an audio tower is untested.
    backbones |= {outer: [] for n in convs for outer in _around(n) if outer in backbones}
    around_blocks = {outer for name in blocks for outer in _around(name)}
    for name, model in models.items() if convs else ():
        takes_tokens = "input_ids" in inspect.signature(model.forward).parameters
        is_covered = name in around_blocks or backbones.keys() & _around(name)
        if takes_tokens and model.base_model is model and not is_covered:
            backbones[name] = []
    return backbones


def _check_unwrapped(name: str, module: nn.Module) -> None:
    """A wrapper on the instance would go on calling the old class's forward."""
    own = vars(module)
    forward = own.get("_old_forward", own.get("forward"))  # accelerate wraps `_old_forward`.
    is_plain = forward is None or forward == MethodType(type(module).forward, module)
    if not (is_plain or "_kernel_repo" in own or hasattr(module, "_causal_conv1d")):
        raise ArgumentError(
            f"model has a wrapper around the forward of {name or 'its top module'!r}, which would "
            "bypass use_in: call use_in before you wrap or compile that method"
        )


def _change_class(module: nn.Module, *recipe: Any) -> None:
    if hasattr(module, "_causal_conv1d"):
        return
    cls: Any = type(module)
    module.__class__ = _subclass(cls, cls.forward, *recipe)
    for name in ("forward", "_old_forward"):  # accelerate binds the forward to the instance.
        if vars(module).get(name) == MethodType(cls.forward, module):
            setattr(module, name, MethodType(type(module).forward, module))


@functools.cache
def _subclass(cls: type, current_forward: Any, kind: type, *options: Any) -> type:
    """It has the name of `cls`, by which transformers and accelerate find some modules."""
    run = kind(cls, *options)

    @functools.wraps(current_forward)  # Trainer and generate read the signature.
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return run(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:  # By its name, pickle would find `cls`.
        recipe = (cls, kind, *options) if type(self) is subclass else (type(self),)
        return _new_module, recipe, self.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "_causal_conv1d": run}
    subclass = type(cls.__name__, (cls,), {"__module__": cls.__module__, **members})
    return subclass


def _new_module(cls: Any, *recipe: Any) -> Any:
    return object.__new__(_subclass(cls, cls.forward, *recipe) if recipe else cls)


def _new_block(cls: type) -> Any:
    """For pickles of d91fbc0: the models around this block get `use_in` once they are whole."""

    def restore(model: nn.Module, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(model, state)
        old = [k for k, h in model._forward_pre_hooks.items() if type(h) is packing.MarkSequences]
        for key in old:
            del model._forward_pre_hooks[key], model._forward_pre_hooks_with_kwargs[key]
        if old or any(hasattr(module, "_causal_conv1d") for module in model.modules()):
            use_in(model)

    sys.modules["transformers.modeling_utils"].PreTrainedModel.__setstate__ = restore
    return object.__new__(cls)
