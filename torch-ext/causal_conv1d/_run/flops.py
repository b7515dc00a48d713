"""Has `FlopCounterMode` count each op as it does the `nn.Conv1d` with the same outputs."""

import math
import sys
from typing import Any

import torch

from .._core.calls import Backward
from .._core.modes import dispatch_modes
from .._ops import ops

_MODULE = "torch.utils.flop_counter"


def count(call: Any) -> int:
    """The counter leaves out elementwise steps, and so fusions."""
    channels, width = call.weight.shape
    x, weight = (call.x.shape[0], channels, *call.x.shape[2:]), (channels, 1, width)
    if not isinstance(call, Backward):
        return 2 * math.prod(x) * width
    needed = [call.x.requires_grad, call.weight.requires_grad]
    options = [1], [0], [call.dilation], False, [0], channels  # from the stride to the groups
    formula = sys.modules[_MODULE].flop_registry[torch.ops.aten.convolution_backward]
    return formula(
        x, x, weight, None, *options, needed if any(needed) else [True] * 2, out_val=(x, weight)
    )


def register(formulas: dict[str, Any]) -> None:
    """Call it before an op. Importing torch's module here would import Triton for every user."""
    if torch.compiler.is_dynamo_compiling() or _MODULE not in sys.modules:
        return
    # A counter copies the module's registry when it is made, so running ones need the formulas too.
    counters = [getattr(mode, "counter", None) for mode in dispatch_modes()]
    for owner in (sys.modules[_MODULE], *counters):
        registry = getattr(owner, "flop_registry", None)
        if registry is not None and ops.conv_prefill not in registry:
            for name, formula in formulas.items():
                registry.setdefault(getattr(ops, name), formula)
