"""Workloads for `kernels benchmark`, which checks and times each against its `verify_` method."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from kernels.benchmark import Benchmark
from torch import Tensor

WIDTH = 4


class CausalConv1d(Benchmark):
    seed = 0

    def uniform(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=dtype).uniform_(-1, 1)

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
        self.prepare(self.uniform(1, 2048, 8192, dtype=torch.bfloat16).mT)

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
