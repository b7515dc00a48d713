"""The inputs that the GPU comparison times, and the bytes that each must move."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch


@dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    state: torch.Tensor | None = None
    slots: torch.Tensor | None = None
    cache_seqlens: torch.Tensor | None = None
    cu_seqlens: torch.Tensor | None = None
    seq_idx: torch.Tensor | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    channels: int
    length: int
    channel_last: bool = True
    pitch: int = 0  # x is the middle of a tensor with this many channels
    width: int = 4
    dilation: int = 1
    activation: str | None = "silu"
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype | None = None  # where it differs
    transposed_dout: bool = False  # the backward's `dout` has the other layout than `x`
    sequences: int = 0  # packed into one batch entry
    last_sequence: int = 0  # tokens that no other sequence starts in
    packing: Literal["seq_idx", "cu_seqlens"] = "seq_idx"
    states: bool = False  # initial and final
    state_columns: int = 0  # makes it an update
    pool: int = 0  # slots that an update picks from at random
    pool_channel_last: bool = False  # as vLLM's is
    ring: bool = False  # the update's state is a ring

    @property
    def passes(self) -> tuple[str, ...]:
        if self.state_columns:
            return ("update",)
        return ("backward",) if self.transposed_dout else ("forward", "backward")

    @property
    def history(self) -> int:
        return (self.width - 1) * self.dilation

    @property
    def state_shape(self) -> tuple[int, int, int]:
        is_varlen = self.sequences and self.packing == "cu_seqlens"
        columns = self.state_columns or (self.history if self.states else 0)
        return (self.sequences if is_varlen else self.batch, self.channels, columns)

    def bytes_moved(self, which: str) -> int:
        tensors = 3 if which == "backward" else 2
        tokens = self.batch * self.channels * self.length
        if self.ring:  # only the history is read, and only the new columns are written
            columns = self.history + min(self.length, self.state_columns)
            return (2 * tokens + self.batch * self.channels * columns) * self.dtype.itemsize
        return tensors * (tokens + torch.Size(self.state_shape).numel()) * self.dtype.itemsize

    def draw(self) -> Inputs:
        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=self.dtype, device="cuda")

        pitch = self.pitch or self.channels
        if self.channel_last:
            wide = normal(self.batch, self.length, pitch).mT
        else:
            wide = normal(self.batch, pitch, self.length)
        x = wide.narrow(1, (pitch - self.channels) // 16 * 8, self.channels)
        weight, bias = normal(self.channels, self.width), normal(self.channels)
        inputs = Inputs(x, *(each.to(self.weight_dtype or self.dtype) for each in (weight, bias)))

        count, channels, columns = self.state_shape
        if self.states or self.pool_channel_last:
            inputs = replace(inputs, state=normal(self.pool or count, columns, channels).mT)
        elif self.state_columns:
            inputs = replace(inputs, state=normal(self.pool or count, channels, columns))
        if self.pool:
            inputs = replace(inputs, slots=torch.randperm(self.pool)[:count].int().cuda())
        if self.ring:
            inputs = replace(inputs, cache_seqlens=torch.randint(1000, (count,)).int().cuda())
        if self.sequences:
            cuts = random.Random(0).sample(
                range(1, self.length - self.last_sequence), self.sequences - 1
            )
            offsets = torch.tensor([0, *sorted(cuts), self.length])
            ids = torch.repeat_interleave(offsets.diff())[None]
            inputs = replace(inputs, cu_seqlens=offsets.int().cuda(), seq_idx=ids.int().cuda())
        return inputs

    def draw_dout(self, out: torch.Tensor) -> torch.Tensor:
        dout = torch.randn_like(out)
        if not self.transposed_dout:
            return dout
        return dout.contiguous() if self.channel_last else dout.mT.contiguous().mT


MODELS = [
    Workload("mamba2-2.7b", 8, 5376, 2048, pitch=10576),
    Workload("qwen3-next", 4, 8192, 4096),
    Workload("packed-16k", 1, 8192, 16384, sequences=24),
    Workload("packed-shard", 1, 1024, 8192, sequences=5),
    Workload("transposed-dout", 2, 8192, 4096, transposed_dout=True),
    Workload("prefill-512", 1, 8192, 512),
    Workload("lfm2", 8, 2048, 4096, width=3, activation=None),
    Workload("odd-pitch", 8, 5376, 2048, pitch=10578),
    Workload("lfm3", 8, 2048, 4096, width=7, activation=None),
    Workload("mamba-2.8b", 8, 5120, 2048, channel_last=False, pitch=10240),
    Workload("odd-2047", 8, 5120, 2047, channel_last=False),
    Workload("short-128", 64, 4096, 128, channel_last=False),
    Workload("long-128k", 1, 512, 131072, channel_last=False),
    Workload("decode-1", 1, 8192, 1, state_columns=4),
    Workload("decode-64", 64, 8192, 1, state_columns=4),
    Workload("decode-256", 256, 8192, 1, state_columns=4),
    Workload("decode-1024", 1024, 8192, 1, state_columns=4),
    Workload("decode-256-pool", 256, 8192, 1, state_columns=3, pool=512),
    Workload("decode-256-vllm", 256, 8192, 1, state_columns=3, pool=512, pool_channel_last=True),
    Workload("draft-128x4", 128, 8192, 4, state_columns=4),
]

# Small enough that the GPU is never what an eager call waits for.
HOST = [Workload("host", 1, 1536, 64), Workload("host", 1, 1536, 1, state_columns=4)]


def both_layouts(workloads: list[Workload]) -> list[Workload]:
    return [
        replace(workload, name=f"{workload.name} {layout}", channel_last=layout == "CL")
        for workload in workloads
        for layout in ("CL", "CF")
    ]


FILTERS = both_layouts(
    [
        Workload("W=4 dilation=3", 4, 2048, 4096, dilation=3),
        Workload("W=4 dilation=3 packed", 1, 2048, 16384, dilation=3, sequences=24),
        Workload("W=7 dilation=2", 4, 2048, 4096, width=7, dilation=2),
        Workload("W=4 dilation=64", 4, 2048, 4096, dilation=64),
        Workload("W=4 packed odd", 1, 2047, 16383, sequences=24),
    ]
    + [Workload(f"W={width}", 4, 1024, 4096, width=width) for width in (8, 9, 32, 256)]
)

packed = partial(Workload, packing="cu_seqlens")
PACKED = [
    packed("512 tokens", 1, 6144, 512, sequences=4),
    packed("2,048 tokens", 1, 2048, 2048, sequences=8),
    packed("8,192 tokens", 1, 4096, 8192, sequences=16),
    packed("16,384 tokens", 1, 8192, 16384, sequences=24),
]

ragged = partial(packed, states=True)
RAGGED = both_layouts(
    [
        ragged("24 sequences", 1, 4096, 16384, sequences=24),
        ragged("240 sequences", 1, 4096, 163840, sequences=240),
        ragged("7,000 short", 1, 512, 28000, sequences=7000),
        ragged("70,000 short", 1, 512, 280000, sequences=70000),
        ragged("1 long and 7,000 short", 1, 512, 280000, sequences=7001, last_sequence=252000),
    ]
)
