"""Has `FlopCounterMode` count each op as it does the `nn.Conv1d` with the same outputs."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor

from .._arguments import FUSION_OPTION_COUNT, Draft, Prefill, Update, split_conv
from .._ops import ops
from .modes import dispatch_modes

_MODULE = "torch.utils.flop_counter"


def _shape(call: Any) -> tuple[int, ...]:
    """Of the convolution's input, which has fewer channels than a gated `x`."""
    return call.x.shape[0], call.weight.shape[0], *call.x.shape[2:]


def _forward(call: Any) -> int:
    return 2 * math.prod(_shape(call)) * call.weight.shape[1]


def _backward(*arguments: Any, out_val: tuple[Tensor, ...]) -> int:
    conv, *_ = split_conv(*arguments)
    x, (channels, width) = _shape(conv), conv.weight.shape
    weight = (channels, 1, width)
    needed = [conv.x.requires_grad, conv.weight.requires_grad]
    options = [1], [0], [conv.dilation], False, [0], channels  # from the stride to the groups
    count = sys.modules[_MODULE].flop_registry[torch.ops.aten.convolution_backward]
    return count(
        x, x, weight, None, *options, needed if any(needed) else [True] * 2, out_val=(x, weight)
    )


def _fused(formula: Any) -> Any:
    """The counter leaves out elementwise steps."""
    return lambda *arguments, out_val: formula(*arguments[:-FUSION_OPTION_COUNT], out_val=out_val)


_FORMULAS = {
    "conv": lambda *arguments, out_val: _forward(split_conv(*arguments)[0]),
    "conv_backward": _backward,
    "conv_update": lambda *arguments, out_val: _forward(Update(*arguments)),
    "conv_prefill": lambda *arguments, out_val: _forward(Prefill(*arguments)),
    "conv_draft": lambda *arguments, out_val: _forward(Draft(*arguments[: len(Draft._fields)])),
}
_FORMULAS |= {name.replace("conv", "conv_fused"): _fused(each) for name, each in _FORMULAS.items()}


def register() -> None:
    """Call it before an op. Importing torch's module here would import Triton for every user."""
    if torch.compiler.is_dynamo_compiling() or _MODULE not in sys.modules:
        return
    # A counter copies the module's registry when it is made, so running ones need the formulas too.
    counters = [getattr(mode, "counter", None) for mode in dispatch_modes()]
    for owner in (sys.modules[_MODULE], *counters):
        registry = getattr(owner, "flop_registry", None)
        if registry is not None and ops.conv_prefill not in registry:
            for name, formula in _FORMULAS.items():
                registry.setdefault(getattr(ops, name), formula)
