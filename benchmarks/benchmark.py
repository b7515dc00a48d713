"""Workloads for `kernels benchmark`, which checks and times each against its `verify_` method."""

import torch
import torch.nn.functional as F
from kernels.benchmark import Benchmark
from torch import Tensor

WIDTH = 4
TOKENS = 2048
QKV_SIZES, HEAD_SIZE = (2048, 2048, 4096), 128


class CausalConv1d(Benchmark):
    seed = 0

    def uniform(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=dtype).uniform_(-1, 1)

    def prepare(self, x: Tensor, channels: int = 0, width: int = WIDTH) -> None:
        # Sums stay below 1, where PyTorch's two roundings fit the runner's tolerance of 0.01.
        self.x, channels = x, channels or x.shape[1]
        self.weight = self.uniform(channels, width, dtype=x.dtype) / (width + 1)
        self.bias = self.uniform(channels, dtype=x.dtype) / (width + 1)

    def conv1d(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        channels, width = self.weight.shape
        out = F.conv1d(x, self.weight[:, None], bias, padding=width - 1, groups=channels)
        return out[..., : x.shape[2]]

    def setup_base(self) -> None:
        self.prepare(self.uniform(2, 64, 128, dtype=torch.float16))

    def setup_large(self) -> None:
        self.prepare(self.uniform(8, 512, 512, dtype=torch.float16))

    def setup_xlarge(self) -> None:
        self.prepare(self.uniform(8, 1024, 2048, dtype=torch.float16))

    def setup_prefill(self) -> None:
        self.prepare(self.uniform(1, TOKENS, 8192).mT)

    def benchmark_base(self) -> None:
        self.out = self.kernel.causal_conv1d_fn(self.x, self.weight, self.bias, activation="silu")

    def verify_base(self) -> Tensor:
        return F.silu(self.conv1d(self.x, self.bias))

    benchmark_large = benchmark_xlarge = benchmark_prefill = benchmark_base
    verify_large = verify_xlarge = verify_prefill = verify_base

    def setup_decode(self) -> None:
        self.prepare(self.uniform(64, 8192, 1))
        self.state = self.uniform(64, 8192, WIDTH)
        # The runner compares our first step with one of many by PyTorch, so those start alike.
        self.first_state, self.next_state = self.state.clone(), self.state.clone()

    def benchmark_decode(self) -> None:
        self.out = self.kernel.causal_conv1d_update(
            self.x, self.state, self.weight, self.bias, "silu"
        )

    def verify_decode(self) -> Tensor:
        window = torch.cat([self.first_state[..., 1:], self.x], dim=2)
        self.next_state.copy_(window)
        return F.silu(F.conv1d(window, self.weight[:, None], self.bias, groups=window.shape[1]))

    # The blocks of LFM2, of Canon layers and of Qwen3-Next, which fused GPU kernels serve.

    def setup_gated(self) -> None:
        self.prepare(self.uniform(1, TOKENS, 3 * 2048).mT, channels=2048, width=3)
        self.fuse = self.kernel.Gated()

    def benchmark_gated(self) -> None:
        self.out = self.kernel.causal_conv1d_fn(self.x, self.weight, fuse=self.fuse)

    def verify_gated(self) -> Tensor:
        b, c, v = self.x.chunk(3, dim=1)
        return c * self.conv1d(b * v)

    def setup_residual(self) -> None:
        self.prepare(self.uniform(1, TOKENS, 4096).mT)
        self.fuse = self.kernel.Residual()

    benchmark_residual = benchmark_gated

    def verify_residual(self) -> Tensor:
        return self.x + self.conv1d(self.x)

    def setup_split(self) -> None:
        self.prepare(self.uniform(1, TOKENS, sum(QKV_SIZES)).mT)
        self.fuse = self.kernel.Split(QKV_SIZES, l2norm=(HEAD_SIZE, HEAD_SIZE, None))

    def benchmark_split(self) -> None:
        # The runner checks one tensor, and joining the three would add a copy to the time.
        _, self.out, _ = self.kernel.causal_conv1d_fn(
            self.x, self.weight, activation="silu", fuse=self.fuse
        )

    def verify_split(self) -> Tensor:
        q, k, _ = F.silu(self.conv1d(self.x)).split(QKV_SIZES, dim=1)
        _, k = normalize_heads(q), normalize_heads(k)
        return k


def normalize_heads(x: Tensor) -> Tensor:
    heads = x.float().unflatten(1, (-1, HEAD_SIZE))
    return (heads * (heads.square().sum(2, keepdim=True) + 1e-6).rsqrt()).flatten(1, 2).to(x.dtype)
