"""Offers this build's layers to transformers' own substitution, with no download."""

import contextvars
import dataclasses
import functools
import importlib
import os
import sys
from typing import Any

from .. import _functions
from .._backends import backend_for
from . import convolution
from .marks import EXPLICIT

_WHOLE = "causal_conv1d_forward"  # transformers has no entry of this name, so ours stays.


@dataclasses.dataclass(frozen=True)
class ThisBuild:
    """`kernels` asks of a repository only that it hashes and loads."""

    layer_name: str
    device: str

    def load(self) -> Any:
        return getattr(importlib.import_module("..layers", __package__), self.layer_name)


class _Offer(dict):
    """A repository by mode. It looks empty where it would slow a model or make `kernels` raise.

    That can't be settled on import, when no model file has loaded and no GPU may be touched.
    """

    def __contains__(self, mode: object) -> bool:
        if not super().__contains__(mode):
            return False
        name, device, modules = self[mode].layer_name, self[mode].device, sys.modules.copy()
        found = [vars(v).get(name) for k, v in modules.items() if v and ".modeling_" in k]
        theirs = [function for function in found if hasattr(function, "kernel_layer_name")]
        is_native = backend_for("cpu" if device == "cpu" else "cuda") == device
        return is_native and all(convolution.fits(name, function) for function in theirs)


def _offer(name: str, **devices: Any) -> None:
    kernels = importlib.import_module("kernels")
    entries = {
        devices.get(kind, kind): _Offer({kernels.Mode.FALLBACK: ThisBuild(name, kind)})
        for kind in ("cpu", "cuda", "rocm")
    }
    kernels.register_kernel_mapping({name: entries})


def register() -> None:
    """Makes each model that transformers loads from now on use this kernel."""
    kernels = importlib.import_module("kernels")
    _offer(_WHOLE)
    # transformers registers its entries for the inner functions anew at each `from_pretrained`,
    # `train()` and `eval()`. They cover every capability, and the narrowest range wins.
    cuda = kernels.Device("cuda", kernels.CUDAProperties(1, 9999))
    rocm = kernels.Device("rocm", kernels.ROCMProperties(1, 9999))
    for name in ("causal_conv1d_fn", "causal_conv1d_update"):
        _offer(name, cuda=cuda, rocm=rocm)


def _resolve_to_stand_in(resolve: Any, *args: Any, **kwargs: Any) -> Any:
    """With no layer mapped, transformers calls the package's functions, which it looks up here.

    Those lack some activations, and would cut at the wrong columns once a cache is joined to `x`.
    """
    function = resolve(*args, **kwargs)
    if function not in (_functions.causal_conv1d_fn, _functions.causal_conv1d_update):
        return function
    stand_in, known = getattr(convolution, function.__name__), {"activation", *EXPLICIT}

    @functools.wraps(function)  # transformers drops the keywords that the signature lacks.
    def call(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if known.issuperset(kwargs) else function)(*args, **kwargs)

    return call


class _OfferOnImport:
    """A finder for `sys.meta_path` that finds nothing, and only waits for transformers to load."""

    is_waiting = True

    def find_spec(self, *_: object) -> None:
        hub: Any = sys.modules.get("transformers.integrations.hub_kernels")
        if not (self.is_waiting and hasattr(hub, "use_kernel_func_from_hub_with_fallback")):
            return
        self.is_waiting = False
        if resolve := getattr(hub, "resolve_internal_import", None):
            hub.resolve_internal_import = functools.partial(_resolve_to_stand_in, resolve)
        if not sys.modules.get("kernels") or os.environ.get("CAUSAL_CONV1D_TRANSFORMERS") == "0":
            return
        mapping = sys.modules["kernels"].register_kernel_mapping.__globals__.get("_KERNEL_MAPPING")
        outermost = contextvars.Context()  # The import may happen inside `use_kernel_mapping`.
        if mapping is not None and _WHOLE not in outermost.run(mapping.get):  # A user's own stays.
            outermost.run(_offer, _WHOLE)


def offer_to_transformers() -> None:
    sys.meta_path.insert(0, finder := _OfferOnImport())
    finder.find_spec()
