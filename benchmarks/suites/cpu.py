"""The CPU backend, beside eager PyTorch, torch.compile and a bare SiLU."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor

from ..harness import Bench, Case
from ..timing import Call
from ..workload import Inputs, Workload, call_of, cases_of
from .convolution import compiled, conv1d, shifted_products
from .sweeps import describe


def variants(*workloads: Workload) -> Iterator[Workload]:
    """The layout is that of `x`, and in a decode that of the state."""
    for workload, dtype, last in product(workloads, (torch.float32, torch.bfloat16), (False, True)):
        pool_last = last and bool(workload.state_columns)
        variant = replace(workload, dtype=dtype, channel_last=last, pool_channel_last=pool_last)
        yield replace(variant, name=describe(variant))


WORKLOADS = [
    *variants(Workload("", 1, 4096, 896), Workload("", 4, 1792, 2048)),
    *variants(Workload("", 2, 2048, 1024, width=3, activation=None)),
    *variants(*(Workload("", batch, 8192, 1, state_columns=4) for batch in (1, 32))),
]


def decode_step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    state.copy_(torch.cat([state[..., 1:], x], dim=-1))
    return F.silu((state * weight).sum(-1) + bias)


def eager(workload: Workload, which: str, inputs: Inputs) -> Call | None:
    if which == "update":
        return partial(decode_step, inputs.x, inputs.state, inputs.weight, inputs.bias)
    return conv1d(workload, which, inputs)


def torch_compile(workload: Workload, which: str, inputs: Inputs) -> Call:
    if which == "update":
        return partial(compiled(decode_step), inputs.x, inputs.state, inputs.weight, inputs.bias)
    function = compiled(shifted_products, workload)
    return call_of(function, workload, which, x=inputs.x, weight=inputs.weight, bias=inputs.bias)


def bare_silu(workload: Workload, which: str, inputs: Inputs) -> Call | None:
    return partial(F.silu, inputs.x) if which == "forward" and workload.activation else None


def keep_freed_memory() -> None:
    """Otherwise glibc unmaps some results, and page faults swamp whichever call comes next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def cases(bench: Bench) -> Iterator[Case]:
    if bench.backend != "cpu":
        sys.exit("This build has no CPU library: run python scripts/build.py --backend cpu")
    keep_freed_memory()
    torch._functorch.config.donated_buffer = False  # a backward is timed by running it again
    peers = {"eager": eager, "torch.compile": torch_compile, "F.silu": bare_silu}
    return cases_of(WORKLOADS, peers)
