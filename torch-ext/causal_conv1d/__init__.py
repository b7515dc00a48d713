"""Causal depthwise 1-D convolution for CUDA, ROCm and the CPU."""

from . import cpp_functions, layers
from ._backends import backend_for
from ._sequence_parallel import causal_conv1d_sequence_parallel
from .causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_prefill, causal_conv1d_update
from .causal_conv1d_varlen import causal_conv1d_varlen_states

# The Dao-AILab release whose interface this is, so that pins on it hold, then our hub version.
__version__ = "1.7.0+hub.3"

__all__ = [
    "backend_for",
    "causal_conv1d_fn",
    "causal_conv1d_prefill",
    "causal_conv1d_sequence_parallel",
    "causal_conv1d_update",
    "causal_conv1d_varlen_states",
    "cpp_functions",
    "layers",
]
