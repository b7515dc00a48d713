"""Workloads for `kernels benchmark`, which checks and times each against its `verify_` method."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from kernels.benchmark import Benchmark
from torch import Tensor

WIDTH = 4
TOKENS = 2048
QKV_SIZES, HEAD_SIZE = (2048, 2048, 4096), 128


class Workloads:
    """Not a `Benchmark`, as the runner raises for one that has no workload."""

    device: str

    def uniform(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=dtype).uniform_(-1, 1)


class CausalConv1d(Workloads, Benchmark):
    seed = 0

    def prepare(self, x: Tensor) -> None:
        # Sums stay below 1, where PyTorch's two roundings fit the runner's tolerance of 0.01.
        self.x = x
        self.weight = self.uniform(x.shape[1], WIDTH, dtype=x.dtype) / (WIDTH + 1)
        self.bias = self.uniform(x.shape[1], dtype=x.dtype) / (WIDTH + 1)

    def setup_base(self) -> None:
        self.prepare(self.uniform(2, 64, 128, dtype=torch.float16))

    def setup_large(self) -> None:
        self.prepare(self.uniform(8, 512, 512, dtype=torch.float16))

    def setup_xlarge(self) -> None:
        self.prepare(self.uniform(8, 1024, 2048, dtype=torch.float16))

    def setup_prefill(self) -> None:
        self.prepare(self.uniform(1, TOKENS, 8192, dtype=torch.bfloat16).mT)

    def setup_decode(self) -> None:
        self.prepare(self.uniform(64, 8192, 1, dtype=torch.bfloat16))
        self.state = self.uniform(64, 8192, WIDTH, dtype=torch.bfloat16)
        # The runner compares our first step with one of many by PyTorch, so those start alike.
        self.first_state, self.next_state = self.state.clone(), self.state.clone()

    def conv1d(self, x: Tensor, padding: int) -> Tensor:
        return F.conv1d(x, self.weight[:, None], self.bias, padding=padding, groups=x.shape[1])

    def benchmark_base(self) -> None:
        self.out = self.kernel.causal_conv1d_fn(self.x, self.weight, self.bias, activation="silu")

    def verify_base(self) -> Tensor:
        return F.silu(self.conv1d(self.x, WIDTH - 1)[..., : self.x.shape[2]])

    benchmark_large = benchmark_xlarge = benchmark_prefill = benchmark_base
    verify_large = verify_xlarge = verify_prefill = verify_base

    def benchmark_decode(self) -> None:
        self.out = self.kernel.causal_conv1d_update(
            self.x, self.state, self.weight, self.bias, "silu"
        )

    def verify_decode(self) -> Tensor:
        window = torch.cat([self.first_state[..., 1:], self.x], dim=2)
        self.next_state.copy_(window)
        return F.silu(self.conv1d(window, 0))


class Fused(Workloads, Benchmark):
    """The blocks of LFM2, of Canon layers and of Qwen3-Next, which fused GPU kernels serve."""

    seed = 0

    def prepare(self, channels: int, width: int, fuse: object) -> None:
        self.weight, self.fuse = self.uniform(channels, width) / width, fuse

    def setup_gated(self) -> None:
        self.x = self.uniform(1, TOKENS, 3 * 2048).mT
        self.prepare(2048, 3, self.kernel.Gated())

    def setup_residual(self) -> None:
        self.x = self.uniform(1, TOKENS, 4096).mT
        self.prepare(4096, WIDTH, self.kernel.Residual())

    def setup_gated_decode(self) -> None:
        self.x = self.uniform(64, 1, 3 * 2048)
        self.prepare(2048, 3, self.kernel.Gated())
        self.module = self.kernel.CausalConv1d(2048, 3, bias=False, fuse=self.fuse).to(self.x)
        self.module.load_state_dict({"weight": self.weight[:, None]})
        self.state = self.module.new_state(64).uniform_(-1, 1)
        self.first_state, self.next_state = self.state.clone(), self.state.clone()

    def benchmark_gated(self) -> None:
        self.out = self.kernel.causal_conv1d_fn(self.x, self.weight, fuse=self.fuse)

    def verify_gated(self) -> Tensor:
        b, c, v = self.x.chunk(3, dim=1)
        return c * causal_conv1d(b * v, self.weight)

    benchmark_residual = benchmark_gated

    def verify_residual(self) -> Tensor:
        return self.x + causal_conv1d(self.x, self.weight)

    @torch.no_grad()
    def benchmark_gated_decode(self) -> None:
        self.out = self.module(self.x, self.state)

    def verify_gated_decode(self) -> Tensor:
        b, c, v = self.x.mT.chunk(3, dim=1)
        window = torch.cat([self.first_state, b * v], dim=2)
        self.next_state.copy_(window[..., 1:])
        return (c * F.conv1d(window, self.weight[:, None], groups=window.shape[1])).mT

    def setup_split(self) -> None:
        self.x = self.uniform(1, TOKENS, sum(QKV_SIZES)).mT
        qkv = self.kernel.Split(QKV_SIZES, l2norm=(HEAD_SIZE, HEAD_SIZE, None))
        self.prepare(sum(QKV_SIZES), WIDTH, qkv)

    def benchmark_split(self) -> None:
        # The runner checks one tensor, and joining the three would add a copy to the time.
        _, self.out, _ = self.kernel.causal_conv1d_fn(
            self.x, self.weight, activation="silu", fuse=self.fuse
        )

    def verify_split(self) -> Tensor:
        q, k, _ = F.silu(causal_conv1d(self.x, self.weight)).split(QKV_SIZES, dim=1)
        _, k = normalize_heads(q), normalize_heads(k)
        return k


def causal_conv1d(x: Tensor, weight: Tensor) -> Tensor:
    channels, width = weight.shape
    return F.conv1d(x, weight[:, None], padding=width - 1, groups=channels)[..., : x.shape[2]]


def normalize_heads(x: Tensor) -> Tensor:
    heads = x.float().unflatten(1, (-1, HEAD_SIZE))
    return (heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt()).flatten(1, 2).to(x.dtype)
