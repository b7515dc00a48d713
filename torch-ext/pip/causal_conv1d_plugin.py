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
from collections.abc import Callable
from inspect import Parameter
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

# On any other release, the adapters are first compared with the engine's own functions.
_TESTED = {
    "vllm": ("0.33.0", "0.34.0", "0.35.0", "0.36.0"),
    "sglang": ("0.5.22", "0.5.23", "1.0.1"),
}
_VLLM = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
_SGLANG_TRITON = "sglang.kernels.ops.mamba.causal_conv1d_triton"
_SGLANG_DISPATCH = "sglang.srt.layers.attention.mamba.causal_conv1d"
# Bad arguments raise these before anything is written, so the original can still take the call.
_REFUSALS = (AttributeError, LookupError, NotImplementedError, TypeError, ValueError)

_registered: set[str] = set()
_warned: set[str] = set()


def register_vllm() -> None:
    """The entry point in `vllm.general_plugins`."""
    if not _should_register("vllm"):
        return
    engine = _Engine("vllm", {_VLLM: "vllm"})
    for path, hook in engine.hooks().items():
        original = engine.originals[path]
        _rebind(original, functools.update_wrapper(functools.partial(hook, original), original))


def register_sglang() -> None:
    """The entry point in `sglang.srt.plugins`."""
    if not _should_register("sglang"):
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.utils import is_cuda

    adapters = {_SGLANG_TRITON: "sglang"}
    if is_cuda():  # Elsewhere its other update forwards every call to the Triton one.
        adapters[_SGLANG_DISPATCH] = "_sglang_dispatch"
    for path, hook in _Engine("sglang", adapters).hooks().items():
        HookRegistry.register(path, hook, HookType.AROUND)


def _should_register(engine: str) -> bool:
    if os.environ.get("CAUSAL_CONV1D_PLUGIN") != "1" or engine in _registered:
        return False
    _registered.add(engine)
    return True


class _Engine:
    """An engine's functions, by path. They share a pool's layout, so we take all or none."""

    def __init__(self, name: str, adapters: dict[str, str]) -> None:
        """`adapters` names the module of `causal_conv1d.engines` for each of the engine's."""
        from causal_conv1d import __version__, engines

        self.comparison, self.handed_back = engines._comparison, engines._handed_back.RULES
        self.adapters = {
            f"{theirs}.{function}": getattr(getattr(engines, ours), function)
            for theirs, ours in adapters.items()
            for function in getattr(engines, ours).__all__
        }
        self.originals: dict[str, Function] = {}
        self.logger, self.title = _logger(name), f"causal-conv1d {__version__}"
        version = getattr(sys.modules[name], "__version__", None)
        self.release = f"{name} {version}"
        self.is_on = version in _TESTED[name]
        self.awaits_comparison = not self.is_on

    def hooks(self) -> dict[str, Function]:
        """Logs one line. There are none if an adapter doesn't fit its function."""
        for path, adapter in self.adapters.items():
            module, _, name = path.rpartition(".")
            try:
                self.originals[path] = getattr(importlib.import_module(module), name)
                _check_fit(self.originals[path], adapter)
            except (AttributeError, ImportError, TypeError) as error:
                self._warn_off(path, error)
                return {}
        self._announce()
        return {path: _hook(self, path) for path in self.adapters}

    def takes_calls(self, x: Any) -> bool:
        if self.awaits_comparison and self.comparison.can_run_beside(x):
            self.awaits_comparison = False
            for path, adapter in self.adapters.items():
                try:
                    self.comparison.check(self.originals[path], adapter, x)
                except Exception as error:  # Whatever it was, the engine can do without us.
                    self._warn_off(path, error)
                    return False
            self.is_on = True
            self._announce()
        return self.is_on

    def _announce(self) -> None:
        # An engine may load plug-ins before it sets up logging, when only a warning would be shown.
        level = logging.INFO if self.logger.isEnabledFor(logging.INFO) else logging.WARNING
        on = "%s is on: it serves the causal convolutions of %s"
        waiting = "%s is untested with %s, so it will compare results first"
        self.logger.log(level, on if self.is_on else waiting, self.title, self.release)

    def _warn_off(self, path: str, error: Exception) -> None:
        self.logger.warning("causal-conv1d is off: %s in %s: %s", path, self.release, error)


def _logger(path: str) -> logging.Logger:
    """A child of the engine's own, which has its handlers."""
    return logging.getLogger(f"{path.partition('.')[0]}.{__name__}")


def _defaults(function: Function) -> dict[str, Any]:
    """Those of its named parameters. A required one has `Parameter.empty`."""
    parameters = inspect.signature(function).parameters.values()
    unnamed = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
    return {each.name: each.default for each in parameters if each.kind not in unnamed}


def _check_fit(original: Function, adapter: Function) -> None:
    """Shared parameters must have one default, and any other must be optional."""
    if original.__name__ != adapter.__name__:  # as on vLLM's CPU platform
        raise TypeError(f"it stands for {original.__name__}")
    theirs, ours = _defaults(original), _defaults(adapter)
    for name, default in (theirs | ours).items():
        if name in theirs and name in ours:
            if theirs[name] != default:
                raise TypeError(f"the parameter {name} has another default")
        elif default is Parameter.empty:
            raise TypeError(f"the required parameter {name} is {'gone' if name in ours else 'new'}")


def _warn_once(path: str, reason: str) -> None:
    if path not in _warned:
        _warned.add(path)
        _logger(path).warning("causal-conv1d leaves some calls to %s: %s", path, reason)


def _hook(engine: _Engine, path: str) -> Function:
    """Returns `hook(original, *arguments, **keywords)`, which torch.compile can trace."""
    import torch

    from causal_conv1d import _backends

    function, adapter = engine.originals[path], engine.adapters[path]
    is_handed_back = engine.handed_back.get(adapter, lambda _: False)
    spec, defaults = inspect.getfullargspec(inspect.unwrap(function)), _defaults(function)
    positional, shared = tuple(spec.args), frozenset(defaults.keys() & _defaults(adapter))
    unset = None if spec.varkw else Parameter.empty  # for a keyword that the engine doesn't name
    # Dynamo then logs as it traces, and keeps the graph whole.
    warn = torch.compiler.assume_constant_result(_warn_once)

    def hook(original: Function, /, *arguments: Any, **keywords: Any) -> Any:
        call = dict(zip(positional, arguments)) | keywords
        # The engine has its own errors for a surplus or doubled argument.
        if len(call) < len(arguments) + len(keywords) or not engine.takes_calls(call.get("x")):
            return original(*arguments, **keywords)
        try:
            for name in [name for name in call if name not in shared]:
                if call.pop(name) is not defaults.get(name, unset):
                    raise TypeError(f"it doesn't know the argument {name}")
            # Our slower backends would lose to the engine. On the CPU it has only an interpreter.
            if not (call["x"].is_cpu or _backends.is_native(call["x"].device)):
                raise NotImplementedError(f"it has no native library for {call['x'].device}")
            if not is_handed_back(call):
                return adapter(**call)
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
