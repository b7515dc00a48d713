"""Runs a block, a module that convolves, on this kernel and with its samples apart."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import ArgumentError
from . import convolution, lfm
from .packing import BUILD, IN_PACKED_CALL, KEYWORD, MARKS, MASKS, Packing

# What a block convolves with. The last is Inkling2's, which this kernel doesn't replace.
FUNCTIONS = ("causal_conv1d_forward", "causal_conv1d_fn", "dynamic_causal_conv1d_forward")

# The scans that keep samples apart, unless they run in PyTorch: their module and their keyword.
_SCANS = {
    "chunk_gated_delta_rule": ("fla.ops.gated_delta_rule", "cu_seq_lens_q"),
    "chunk_kda": ("fla.ops.kda", "cu_seqlens"),
    "mamba_chunk_scan_combined": ("mamba_ssm.ops.triton.ssd_combined", "seq_idx"),
}
_WITHOUT_SCAN = ("ShortConv", "ShortConvolution", "PLELayer")


def file_of(cls: type, name: str) -> Any:
    """The model file whose function `name` a block calls, if this kernel can stand in for it."""
    files = (sys.modules.get(base.__module__) for base in cls.__mro__)
    return next((f for f in files if convolution.fits(name, getattr(f, name, None))), None)


def _is_transformers_own(function: Any) -> bool:
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    inner = getattr(function, "__wrapped__", None)
    return package in ("transformers", "kernels") and (inner is None or _is_transformers_own(inner))


@functools.cache
def _redirect(function: nn.Module, name: str) -> None:
    """Makes a model file's function call this kernel when marked, and do as before otherwise."""
    ours, before = getattr(convolution, name), function.forward

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        first = args[0] if args else kwargs.get("conv1d")
        build = getattr(first, BUILD, None) if isinstance(first, nn.Module) else kwargs.get(BUILD)
        return (ours if build == __package__ else before)(*args, **kwargs)

    function.forward = forward


class Block:
    """The forward of a block. It looks up its class's own at each call, so a later patch runs."""

    def __init__(self, cls: Any, function: str) -> None:
        self.cls, self.function = cls, function
        self.stock = cls.forward if _is_transformers_own(cls.forward) else None
        self.fused, self.replaced, self.has_scan = None, None, True
        if function in FUNCTIONS[:2]:
            file = file_of(cls, function)
            _redirect(getattr(file, function), function)
            if self.stock and cls.__name__.endswith("ShortConv"):
                self.fused = lfm.fused_forward(self.stock, file)
            self.replaced = cls.forward.__qualname__ if self.fused else function
            self.has_scan = not cls.__name__.endswith(_WITHOUT_SCAN)

    def mark_for(self, block: Any, device: torch.device) -> str | None:
        """The keyword with which the block keeps samples apart by itself, if any."""
        if self.cls.forward is not self.stock or hasattr(block, "_kernel_repo"):
            return None
        if not self.has_scan:
            return "seq_idx"
        # transformers gives a package only GPU tensors, and none while torch reports an export.
        may_use_package = device.type == "cuda" and not torch.compiler.is_exporting()
        for name, (package, keyword) in _SCANS.items():
            if name in block._kernel_funcs:
                scan = block._kernel_funcs[name]
                is_from_hub = scan.forward.__func__ is not type(scan).forward
                if is_from_hub or (may_use_package and sys.modules.get(package) is not None):
                    return keyword
        return None

    def __call__(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        packing = kwargs.pop(KEYWORD, None)
        for name in MASKS:
            if isinstance(kwargs.get(name), Packing):
                packing, kwargs[name] = kwargs[name], None
        x = args[0] if args else kwargs["hidden_states"]
        forward = self._forward(block, x)
        if self.function == "causal_conv1d_fn":
            kwargs[BUILD] = __package__
        if packing is None and (torch.compiler.is_compiling() or not IN_PACKED_CALL.get()):
            return forward(block, *args, **kwargs)
        if packing is None or x.shape[:2] != packing.seq_idx.shape:
            raise ArgumentError(
                f"the boundaries of a packed batch don't reach {self.cls.__name__}: have its layer "
                "hand down its keywords and whole rows, or don't pack"
            )

        kwargs = {name: value for name, value in kwargs.items() if name not in MARKS}
        mark = self.mark_for(block, x.device)
        if mark == "seq_idx":
            return forward(block, *args, **kwargs, seq_idx=packing.seq_idx.to(x.device))
        if mark is not None:  # fla takes one row.
            kwargs = {**kwargs, mark: packing.offsets.to(x.device)}
            kwargs.pop("hidden_states", None)
            return forward(block, x.flatten(0, 1)[None], *args[1:], **kwargs).view_as(x)
        regrouped = packing.regrouped
        if torch.compiler.is_compiling():
            regrouped = torch.compiler.disable(regrouped, reason="packed samples are regrouped")
        return regrouped(functools.partial(forward, block), _is_sharded(block), *args, **kwargs)

    def _forward(self, block: Any, x: Tensor) -> Any:
        conv = block._modules.get("conv1d", block._modules.get("conv"))
        if conv is not None and "base_layer" in conv._modules:
            raise ArgumentError(
                f"{self.cls.__name__} reads its filter's weight, so an adapter on the filter would "
                "never run: move it from PEFT's target_modules to modules_to_save"
            )
        forward = self.cls.forward
        is_fused = self.fused and forward is self.stock and convolution.suits_kernel(x, conv.weight)
        return self.fused if is_fused else forward


def _is_sharded(block: nn.Module) -> bool:
    """Whether calling the block's parts may communicate, as under ZeRO-3 or FSDP.

    Every rank must then call them equally often, and a rank with one sample calls them once.
    """
    parts = list(block.modules())[1:]
    has_hooks = any(p._forward_pre_hooks or hasattr(p, "_fsdp_wrapped_module") for p in parts)
    return has_hooks and torch.distributed.is_available() and torch.distributed.is_initialized()
