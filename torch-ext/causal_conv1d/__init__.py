"""Causal depthwise 1-D convolution for CUDA, ROCm and the CPU."""

# ruff: noqa: F401
# A public module imports from this package only as `from . import name`. Users alias a hub kernel
# as sys.modules["causal_conv1d"], and `from ._name import` would then load a second `_name`.
from . import causal_conv1d_interface, causal_conv1d_varlen, cpp_functions, engines, layers, routes
from ._backends import backend_for
from ._core.checks import ArgumentError
from ._draft import causal_conv1d_draft
from ._functions import (
    causal_conv1d_fn,
    causal_conv1d_prefill,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
)
from ._fusions import Gated, Residual, Split
from ._module import CausalConv1d
from ._run import autograd as _autograd
from ._run import ops as _registered_ops
from ._sequence_parallel import causal_conv1d_sequence_parallel
from ._transformers.mapping import offer_to_transformers as _offer_to_transformers
from ._transformers.mapping import register
from ._transformers.models import use_in

_registered_ops.register(_autograd.save, _autograd.backward)
if __name__ == "causal_conv1d":  # The pip package, which transformers' model files import.
    _offer_to_transformers()

# The Dao-AILab release whose interface this is, so that pins on it hold, then our hub version.
__version__ = "1.7.0+hub.3"

__all__ = [
    "ArgumentError",
    "CausalConv1d",
    "Gated",
    "Residual",
    "Split",
    "backend_for",
    "causal_conv1d_draft",
    "causal_conv1d_fn",
    "causal_conv1d_prefill",
    "causal_conv1d_sequence_parallel",
    "causal_conv1d_update",
    "causal_conv1d_varlen_states",
    "cpp_functions",
    "engines",
    "layers",
    "register",
    "routes",
    "use_in",
]
