"""cuDNN's causal convolution as a peer, through its C functions.

It needs cuDNN 9.29's libcudnn_ext.so.9 where the loader finds it, and CUDA_HOME, as it compiles a
kernel for each shape.
"""

import ctypes
from functools import cache

import torch
from torch import Tensor

from ..timing import Call
from ..workload import Inputs, Workload

DATA_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 9}
ACTIVATIONS = {None: 0, "silu": 1}


@cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcudnn_ext.so.9")
    except OSError:
        return None


def cudnn(workload: Workload, which: str, inputs: Inputs) -> Call | None:
    """It adds to float32 gradients of the filter, so its backward includes clearing them."""
    x, weight, bias = inputs.x, inputs.weight, inputs.bias
    is_plain = not (workload.lengths or workload.states or workload.pitch or workload.dilation > 1)
    if not x.is_cuda or not is_plain or bias is None or not library():
        return None
    layout = "Nwh" if workload.channel_last else ""
    function = getattr(library(), f"cudnnCausalConv1d{layout}{which.title()}")
    weight = weight.mT.contiguous() if workload.channel_last else weight
    dout = workload.draw_dout(x)

    def run(tensors: list[Tensor], *dtypes: torch.dtype) -> list[Tensor]:
        pointers = torch.cuda.current_stream().cuda_stream, *(t.data_ptr() for t in tensors)
        codes = *(DATA_TYPES[dtype] for dtype in dtypes), ACTIVATIONS[workload.activation]
        if status := function(*map(ctypes.c_void_p, pointers), *x.shape, workload.width, *codes):
            raise RuntimeError(f"cuDNN's status is {status}")
        return tensors

    def backward() -> list[Tensor]:
        sums = x.new_zeros(weight.numel() + bias.numel(), dtype=torch.float32)
        gradients = torch.empty_like(x), *sums.split(weight.numel())
        return run([x, weight, bias, dout, *gradients], x.dtype, torch.float32)

    if which == "backward":
        return backward
    return lambda: run([x, weight, bias, torch.empty_like(x)], x.dtype)
