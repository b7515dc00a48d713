"""Puts causal_conv1d's kernels into vLLM and SGLang, if CAUSAL_CONV1D_PLUGIN=1.

Both engines run every installed plug-in in every process. So until the variable is set, this
module imports only what an engine has loaded by then.
"""

import functools
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

_VLLM = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
_SGLANG_TRITON = "sglang.kernels.ops.mamba.causal_conv1d_triton"
_SGLANG_DISPATCH = "sglang.srt.layers.attention.mamba.causal_conv1d"
_FUNCTIONS = ("causal_conv1d_fn", "causal_conv1d_update")
# SGLang's dispatching prefill hands these on to its Triton one.
_FORWARDED = ("seq_lens_cpu", "validate_data", "block_table", "output_split_size")
# An adapter raises these before it writes anything, so the original can still take the call.
_REFUSALS = (NotImplementedError, TypeError, ValueError)

_registered: set[str] = set()
_warned: set[str] = set()


def register_vllm() -> None:
    """The entry point in `vllm.general_plugins`."""
    if not _should_register("vllm"):
        return
    from causal_conv1d.engines import vllm

    if not _signatures_match("vllm", {_VLLM: vllm}):
        return
    for name in _FUNCTIONS:
        original = getattr(sys.modules[_VLLM], name)
        served = functools.partial(_hook(f"{_VLLM}.{name}", getattr(vllm, name)), original)
        _rebind(original, functools.update_wrapper(served, original))
    _announce("vllm")


def register_sglang() -> None:
    """The entry point in `sglang.srt.plugins`."""
    if not _should_register("sglang"):
        return
    from causal_conv1d.engines import _sglang_dispatch, sglang

    adapters = {_SGLANG_TRITON: sglang, _SGLANG_DISPATCH: _sglang_dispatch}
    if not _signatures_match("sglang", adapters):
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.utils import is_cuda

    if not is_cuda():  # The dispatching pair then forwards every call to the Triton pair.
        del adapters[_SGLANG_DISPATCH]
    for module, adapter in adapters.items():
        for name in _FUNCTIONS:
            path = f"{module}.{name}"
            forwarded = _FORWARDED if path == f"{_SGLANG_DISPATCH}.causal_conv1d_fn" else ()
            hook = _hook(path, getattr(adapter, name), forwarded)
            HookRegistry.register(path, hook, HookType.AROUND)
    _announce("sglang")


def _should_register(engine: str) -> bool:
    if os.environ.get("CAUSAL_CONV1D_PLUGIN") != "1" or engine in _registered:
        return False
    _registered.add(engine)
    return True


def _logger(path: str) -> logging.Logger:
    """A child of the engine's own, which has its handlers."""
    return logging.getLogger(f"{path.partition('.')[0]}.{__name__}")


def _announce(engine: str) -> None:
    logger = _logger(engine)
    # An engine may load plug-ins before it sets up logging, when only a warning would be shown.
    level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING
    version = sys.modules["causal_conv1d"].__version__
    logger.log(level, "causal-conv1d %s is on: it serves %s's causal convolutions", version, engine)


def _parameters(function: Callable[..., Any]) -> list[tuple[str, Any, Any]]:
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


def _signatures_match(engine: str, adapters: dict[str, ModuleType]) -> bool:
    """Warns if they don't. One difference rules out all, as the functions share a pool's layout."""
    for module, adapter in adapters.items():
        for name in _FUNCTIONS:
            try:
                original = getattr(importlib.import_module(module), name)
                if _parameters(original) == _parameters(getattr(adapter, name)):
                    continue
                reason = f"{module}.{name} has a signature that it doesn't know"
            except (ImportError, AttributeError) as error:
                reason = f"{module}.{name} can't be imported ({error})"
            _logger(engine).warning("causal-conv1d is off: %s", reason)
            return False
    return True


def _warn_once(path: str, reason: str) -> None:
    if path not in _warned:
        _warned.add(path)
        _logger(path).warning("causal-conv1d leaves some calls to %s: %s", path, reason)


def _hook(
    path: str, adapter: Callable[..., Any], forwarded: Iterable[str] = ()
) -> Callable[..., Any]:
    """Returns `hook(original, *arguments, **keywords)`, which torch.compile can trace."""
    import torch

    named = [
        name for name, kind, _ in _parameters(adapter) if kind != inspect.Parameter.VAR_KEYWORD
    ]
    known = frozenset([*named, *forwarded])
    # Dynamo then logs as it traces, and keeps the graph whole.
    warn = torch.compiler.assume_constant_result(_warn_once)

    def hook(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        ours = keywords
        for name in keywords:
            if name not in known:
                if keywords[name] is not None:
                    warn(path, f"it doesn't know the keyword {name}")
                    return original(*arguments, **keywords)
                ours = {key: value for key, value in keywords.items() if key in known}
        try:
            return adapter(*arguments, **ours)
        except _REFUSALS as error:
            is_traced = torch.compiler.is_compiling()  # A message may hold symbolic sizes.
            warn(path, "it can't take their arguments" if is_traced else str(error))
        return original(*arguments, **keywords)

    return hook


def _rebind(original: object, replacement: object) -> None:
    """vLLM has no registry for these functions, and each layer's module holds its own reference."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            for name, value in list(vars(module).items()):
                if value is original:
                    setattr(module, name, replacement)
