"""LFM2's convolution block and Qwen3-Next's Gated DeltaNet, with `fuse` and without it."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..harness import Bench, Case, results_agree
from ..timing import Call, stream_timer
from ..workload import HEAD_SIZE
from .convolution import fla_module
from .fusions import l2norm

SHAPES = {"cuda": (4, 4096, 2048), "cpu": (2, 64, HEAD_SIZE)}  # batch, length, hidden size


def new_filter(channels: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(channels, width) / width**0.5)


class Lfm2Convolution(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.project_in = nn.Linear(hidden, 3 * hidden, bias=False)
        self.filter = new_filter(hidden, 3)
        self.project_out = nn.Linear(hidden, hidden, bias=False)

    def forward(self, tokens: Tensor, kernel: ModuleType, fused: bool) -> Tensor:
        projection = self.project_in(tokens)
        conv = partial(kernel.causal_conv1d_fn, weight=self.filter)
        if fused:
            return self.project_out(conv(projection.mT, fuse=kernel.Gated()).mT)
        b, c, v = projection.chunk(3, dim=-1)
        return self.project_out(c * conv((b * v).mT).mT)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, **rates: Tensor) -> Tensor:
    """fla's kernels, whose backward on Hopper needs Triton 3.7.1, or on a CPU its reference."""
    ops = fla_module("ops.gated_delta_rule")
    if q.is_cuda:
        return ops.chunk_gated_delta_rule(q, k, v, **rates)[0]
    q, k = (each.repeat_interleave(2, dim=2) for each in (q, k))
    return ops.naive_chunk_gated_delta_rule(q, k, v, **rates)[0].to(v.dtype)


class GatedDeltaNet(nn.Module):
    """It has twice as many heads for its values as for its keys."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.sizes = hidden, hidden, 2 * hidden
        heads = 2 * hidden // HEAD_SIZE
        self.project_qkv = nn.Linear(hidden, 4 * hidden, bias=False)
        self.project_gate = nn.Linear(hidden, 2 * hidden, bias=False)
        self.project_rates = nn.Linear(hidden, 2 * heads, bias=False)
        self.filter = new_filter(4 * hidden, 4)
        self.log_decay = nn.Parameter(torch.linspace(-4, 0, heads))
        self.norm = nn.RMSNorm(HEAD_SIZE, eps=1e-6)
        self.project_out = nn.Linear(2 * hidden, hidden, bias=False)

    def qkv(self, tokens: Tensor, kernel: ModuleType, fused: bool) -> list[Tensor]:
        """Each is (batch, length, heads, head size)."""
        x = self.project_qkv(tokens).mT
        conv = partial(kernel.causal_conv1d_fn, x, self.filter, activation="silu")
        if fused:
            parts = conv(fuse=kernel.Split(self.sizes, l2norm=(HEAD_SIZE, HEAD_SIZE, None)))
            return [part.mT.unflatten(-1, (-1, HEAD_SIZE)) for part in parts]
        q, k, v = (part.unflatten(-1, (-1, HEAD_SIZE)) for part in conv().mT.split(self.sizes, -1))
        return [l2norm(q), l2norm(k), v]

    def forward(self, tokens: Tensor, kernel: ModuleType, fused: bool) -> Tensor:
        q, k, v = self.qkv(tokens, kernel, fused)
        forgetting, writing = self.project_rates(tokens).chunk(2, dim=-1)
        g = -self.log_decay.float().exp() * F.softplus(forgetting.float())
        values = delta_rule(q, k, v, g=g, beta=writing.sigmoid())
        return self.project_out(self.norm(values).flatten(-2) * F.silu(self.project_gate(tokens)))


def draw(cls: type[nn.Module], shape: tuple[int, int, int]) -> tuple[nn.Module, Tensor]:
    return cls(shape[2]).bfloat16(), torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)


def contender(which: str, fused: bool, kernel: ModuleType, inputs: Sequence[Any]) -> Call:
    layer, tokens = inputs
    leaves = [tokens, *layer.parameters()]

    def step() -> Sequence[Tensor]:
        # Any fixed `dout` will do, and the tokens have its shape.
        return torch.autograd.grad(layer(tokens, kernel, fused), leaves, tokens.detach())

    return step if which == "step" else torch.no_grad()(lambda: layer(tokens, kernel, fused))


def cases(bench: Bench) -> Iterator[Case]:
    layers: dict[str, type[nn.Module]] = {"LFM2's block": Lfm2Convolution}
    if find_spec("fla"):
        layers["Gated DeltaNet"] = GatedDeltaNet
    timer = stream_timer if bench.on_gpu else None
    method = {"timer": timer, "agree": results_agree, "tracks_memory": True}
    for name, cls in layers.items():
        for which in ("forward", "step"):
            ours = partial(contender, which, True)
            peers = {"unfused": partial(contender, which, False, bench.kernel)}
            yield Case(name, which, partial(draw, cls, SHAPES[bench.device]), ours, peers, **method)
