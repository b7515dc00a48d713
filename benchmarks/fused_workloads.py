"""The blocks that models wrap around the convolution, and the bytes that each must move."""

from __future__ import annotations

import random
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal

import torch

HEAD_SIZE = 128


@dataclass(frozen=True)
class Inputs:
    tokens: torch.Tensor  # (batch, length, channels of x)
    weight: torch.Tensor
    cu_seqlens: torch.Tensor | None = None
    seq_idx: torch.Tensor | None = None
    pool: torch.Tensor | None = None
    slots: torch.Tensor | None = None
    resumed: torch.Tensor | None = None


@dataclass(frozen=True)
class Block:
    name: str
    fusion: Literal["gated", "residual", "split"]
    sizes: tuple[int, ...]  # of the outputs. A split's are q, k and v
    width: int = 4
    activation: str | None = None
    use: Literal["training", "prefill", "decode"] = "training"
    batch: int = 4
    length: int = 4096
    lengths: tuple[int, ...] = ()  # of the sequences that are packed into one batch entry
    packing: Literal["seq_idx", "cu_seqlens"] = "cu_seqlens"
    pitch: int = 0  # x is the start of a projection with this many channels
    pool_channel_last: bool = False  # as vLLM's is

    @property
    def passes(self) -> tuple[str, ...]:
        return ("forward", "step") if self.use == "training" else (self.use,)

    @property
    def channels(self) -> int:
        return sum(self.sizes)

    @property
    def x_channels(self) -> int:
        return 3 * self.channels if self.fusion == "gated" else self.channels

    @property
    def sequences(self) -> int:
        return len(self.lengths) or self.batch

    def bytes_moved(self, which: str) -> int:
        """A step also reads `x` and `dout`, and writes `dx`."""
        per_token = self.x_channels + self.channels
        if which == "step":
            per_token += 2 * self.x_channels + self.channels
        states = 0 if self.use == "training" else self.sequences * self.channels * (self.width - 1)
        return (self.batch * self.length * per_token + 2 * states) * torch.bfloat16.itemsize

    def draw(self, device: str) -> Inputs:
        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=torch.bfloat16, device=device)

        projection = normal(self.batch, self.length, self.pitch or self.x_channels)
        inputs = Inputs(projection[..., : self.x_channels], normal(self.channels, self.width))
        if self.lengths:
            offsets = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32)
            ids = torch.repeat_interleave(offsets.diff())[None]
            inputs = replace(inputs, cu_seqlens=offsets.to(device), seq_idx=ids.int().to(device))
        if self.use == "training":
            return inputs
        size = 2 * self.sequences
        pool = normal(size, self.channels, self.width - 1)
        return replace(
            inputs,
            pool=pool.mT.contiguous().mT if self.pool_channel_last else pool,
            slots=torch.randperm(size)[: self.sequences].int().to(device),
            resumed=torch.ones(self.sequences, dtype=torch.bool, device=device),
        )


def packed(block: Block, suffix: str, lengths: tuple[int, ...]) -> Block:
    name = f"{block.name}-{suffix}"
    return replace(block, name=name, batch=1, length=sum(lengths), lengths=lengths)


GATED = Block("gated", "gated", (2048,), width=3)
RESIDUAL = Block("residual", "residual", (4096,))
SPLIT = Block("split", "split", (2048, 2048, 4096), activation="silu")

CUTS = [0, *sorted(random.Random(0).sample(range(1, 16384), 23)), 16384]
DOCUMENTS = tuple(end - begin for begin, end in pairwise(CUTS))
TRAINING = [
    GATED,
    RESIDUAL,
    SPLIT,
    replace(GATED, name="gated-w7", width=7),
    *(packed(block, "packed", DOCUMENTS) for block in (GATED, RESIDUAL, SPLIT)),
    *(replace(packed(block, "seq-idx", DOCUMENTS), packing="seq_idx") for block in (GATED, SPLIT)),
]

PROMPTS = {"4x2048": (2048,) * 4, "1x512": (512,), "mixed": (1,) * 96 + (1900, 37, 411, 5, 1647)}
SERVED = [replace(SPLIT, pitch=12288), GATED]
ON_SGLANGS_POOL = [
    packed(replace(block, use="prefill"), name, lengths)
    for block in SERVED
    for name, lengths in PROMPTS.items()
] + [
    replace(block, name=f"{block.name}-decode-{batch}", use="decode", batch=batch, length=1)
    for block in SERVED
    for batch in (1, 16, 64, 256)
]
SERVING = ON_SGLANGS_POOL + [
    replace(block, name=f"{block.name}-vllm", pool_channel_last=True) for block in ON_SGLANGS_POOL
]
