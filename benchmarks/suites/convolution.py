"""The bare convolution, beside the Dao-AILab package, fla, torch.compile and F.conv1d."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ExtensionFileLoader
from importlib.util import find_spec
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..harness import Bench, Case, within
from ..timing import Call, host_timer
from ..workload import Inputs, Workload, call_of, case_of, cases_of, through_package
from .cudnn import cudnn

MODELS = [
    Workload("mamba2-2.7b", 8, 5376, 2048, pitch=10576),
    Workload("qwen3-next", 4, 8192, 4096),
    Workload("packed-16k", 1, 8192, 16384).packed(24),
    Workload("packed-shard", 1, 1024, 8192).packed(5),
    Workload("transposed-dout", 2, 8192, 4096, transposed_dout=True),
    Workload("prefill-512", 1, 8192, 512),
    Workload("lfm2", 8, 2048, 4096, width=3, activation=None),
    Workload("odd-pitch", 8, 5376, 2048, pitch=10578),
    Workload("lfm3", 8, 2048, 4096, width=7, activation=None),
    Workload("mamba-2.8b", 8, 5120, 2048, channel_last=False, pitch=10240),
    Workload("odd-2047", 8, 5120, 2047, channel_last=False),
    Workload("short-128", 64, 4096, 128, channel_last=False),
    Workload("long-128k", 1, 512, 131072, channel_last=False),
    *(Workload(f"decode/{batch}", batch, 8192, 1, state_columns=4) for batch in (1, 64, 256, 1024)),
    Workload("decode-pool/CF", 256, 8192, 1, state_columns=3, pool=512),
    Workload("decode-pool/CL", 256, 8192, 1, state_columns=3, pool=512, pool_channel_last=True),
    Workload("draft-128x4", 128, 8192, 4, state_columns=4),
]
# Small enough that the GPU is never what an eager call waits for.
HOST = {
    "forward": Workload("host", 1, 1536, 64),
    "step": Workload("host", 1, 1536, 64),
    "update": Workload("host", 1, 1536, 1, state_columns=4),
}


def both_layouts(*workloads: Workload) -> list[Workload]:
    return [
        replace(workload, name=f"{workload.name}/{layout}", channel_last=layout == "CL")
        for workload in workloads
        for layout in ("CL", "CF")
    ]


varlen = partial(Workload, packing="cu_seqlens")
PACKED = [
    varlen("512 x 6144 in 4", 1, 6144, 512).packed(4),
    varlen("2,048 x 2048 in 8", 1, 2048, 2048).packed(8),
    varlen("8,192 x 4096 in 16", 1, 4096, 8192).packed(16),
    varlen("16,384 x 8192 in 24", 1, 8192, 16384).packed(24),
]
FILTERS = both_layouts(
    Workload("W=4 dilation=3", 4, 2048, 4096, dilation=3),
    Workload("W=4 dilation=3 packed", 1, 2048, 16384, dilation=3).packed(24),
    Workload("W=7 dilation=2", 4, 2048, 4096, width=7, dilation=2),
    Workload("W=4 dilation=64", 4, 2048, 4096, dilation=64),
    Workload("W=4 packed odd", 1, 2047, 16383).packed(24),
    *(Workload(f"W={width}", 4, 1024, 4096, width=width) for width in (8, 9, 32, 256)),
)
wide = partial(Workload, activation=None)
WIDE_FILTERS = [
    *both_layouts(
        wide("parakeet", 64, 1024, 500, width=9),
        wide("granite-speech", 16, 2048, 1000, width=15),
        wide("w2v-bert", 32, 1024, 750, width=31),
        wide("streaming", 64, 1024, 16, width=31, states=True),
    ),
    wide("hyena", 1, 4096, 8192, channel_last=False, width=128),
]
RAGGED = both_layouts(
    varlen("24 sequences", 1, 4096, 16384, states=True).packed(24),
    varlen("240 sequences", 1, 4096, 163840, states=True).packed(240),
    varlen("7,000 short", 1, 512, 28000, states=True).packed(7000),
    varlen("70,000 short", 1, 512, 280000, states=True).packed(70000),
    varlen("1 long and 7,000 short", 1, 512, 280000, states=True).packed(7001, 252000),
)


@cache
def dao_package() -> ModuleType | None:
    # This project installs a module of that name too, but one in Python.
    spec = find_spec("causal_conv1d_cuda")
    is_installed = spec and isinstance(spec.loader, ExtensionFileLoader)
    return import_module("causal_conv1d") if is_installed else None


def dao(workload: Workload, which: str, inputs: Inputs) -> Call | None:
    if not (package := dao_package()) or not 2 <= workload.width <= 4 or workload.dilation > 1:
        return None
    if workload.lengths and (workload.packing == "cu_seqlens" or workload.states):
        return None
    if workload.channel_last and which != "update":
        if workload.channels % 8 or workload.pitch % 8:
            return None
    elif workload.lengths or workload.states:
        return None
    return through_package(workload, which, package, inputs)


def fla_module(name: str) -> ModuleType:
    os.environ.setdefault("FLA_GLUON", "1")  # its fastest kernels
    return import_module(f"fla.{name}")


@cache
def fla_packing(lengths: tuple[int, ...]) -> dict[str, Tensor]:
    """Made beforehand, because making the table of chunks reads the offsets on the host."""
    if not lengths:
        return {}
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device="cuda")
    chunks = fla_module("ops.utils").prepare_chunk_indices(offsets, 64)
    return {"cu_seqlens": offsets, "chunk_indices": chunks}


@cache
def tuned_fla_update(channels: int, width: int, dtype: torch.dtype) -> Callable[..., Any]:
    """fla tunes once for all batch sizes. At B = 1 it may pick a plan that is slow at the rest."""
    update = fla_module("modules.causal_conv1d.ops").causal_conv1d_update
    with torch.device("cuda"):
        large = Workload("", 256, channels, 1, width=width, dtype=dtype, state_columns=width).draw()
    update(large.x[..., 0], large.state, weight=large.weight, bias=large.bias, activation="silu")
    return update


def fla(workload: Workload, which: str, inputs: Inputs) -> Call | None:
    if not find_spec("fla") or not inputs.x.is_cuda or which == "step":
        return None
    if not workload.channel_last or not 2 <= workload.width <= 4 or workload.dilation > 1:
        return None
    if workload.states or workload.pool or workload.ring:
        return None
    x, ops = inputs.x.mT, fla_module("modules.causal_conv1d.ops")
    shared = {"weight": inputs.weight, "bias": inputs.bias, "activation": workload.activation}
    if which == "update":
        if workload.length > 1 or workload.state_columns != workload.width:
            return None
        update = tuned_fla_update(workload.channels, workload.width, workload.dtype)
        return partial(update, x=x[:, 0], cache=inputs.state, **shared)
    shared |= fla_packing(workload.lengths)
    if which == "forward":
        return partial(ops.causal_conv1d_fwd, x=x, residual=None, **shared)
    dout = workload.draw_dout(inputs.x).mT
    return partial(ops.causal_conv1d_bwd, x=x, dy=dout, dht=None, **shared)


@cache
def compiled(function: Callable[..., Any], *fixed: Any) -> Callable[..., Any]:
    """One for all the copies of a case's inputs."""
    return torch.compile(partial(function, *fixed), dynamic=False, fullgraph=True)


def shifted_products(workload: Workload, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The form that torch.compile fuses into one loop."""
    padded = F.pad(x, (workload.history, 0))
    total = bias[:, None].float()
    for tap in range(workload.width):
        start = tap * workload.dilation
        total = total + weight[:, tap, None].float() * padded[..., start : start + workload.length]
    return (F.silu(total) if workload.activation else total).to(x.dtype)


def torch_compile(workload: Workload, which: str, inputs: Inputs) -> Call | None:
    if which != "forward" or workload.lengths or workload.states or workload.width > 8:
        return None
    return partial(compiled(shifted_products, workload), inputs.x, inputs.weight, inputs.bias)


def conv1d(workload: Workload, which: str, inputs: Inputs) -> Call | None:
    if which == "update" or workload.lengths or workload.states:
        return None

    def function(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        padding, dilation = workload.history, workload.dilation
        out = F.conv1d(x, weight[:, None], bias, 1, padding, dilation, workload.channels)
        out = out[..., : workload.length]
        return F.silu(out) if workload.activation else out

    return call_of(function, workload, which, x=inputs.x, weight=inputs.weight, bias=inputs.bias)


PEERS = {"Dao-AILab": dao, "fla": fla, "torch.compile": torch_compile, "F.conv1d": conv1d}


def models_calls(_: Bench) -> Iterator[Case]:
    yield from cases_of(MODELS, PEERS)
    for which, workload in HOST.items():
        yield case_of(workload, which, PEERS, bytes_moved=0, timer=host_timer)


def filters(_: Bench) -> Iterator[Case]:
    yield from cases_of(FILTERS, PEERS)
    yield from cases_of(WIDE_FILTERS, {"cuDNN": cudnn, "F.conv1d": conv1d})


def backends(bench: Bench) -> Iterator[Case]:
    """The models' calls on the backends that serve a GPU without a native library."""
    forced = bench.kernel._backends.forced
    for case in cases_of(MODELS, {"F.conv1d": conv1d}):
        ours = partial(case.ours, bench.kernel)
        others = {name: within(forced(name.lower()), ours) for name in ("Triton", "PyTorch")}
        yield replace(case, peers={**others, **case.peers})
