"""Two real layers with and without `fuse`: their results, time and peak memory.

They are LFM2's convolution block and Qwen3-Next's Gated DeltaNet, with random weights. The second
needs fla. Without a GPU, only the results are compared.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from contenders import load_kernel
from fused_contenders import eager_l2norm
from fused_workloads import HEAD_SIZE
from timing import medians, peak_mebibytes, stream_timer
from torch import Tensor, nn

# Of a result's norm. A few roundings to bfloat16 differ between the two versions.
TOLERANCE = 0.02


def new_filter(channels: int, width: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(channels, width) / width**0.5)


class Lfm2Convolution(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.project_in = nn.Linear(hidden, 3 * hidden, bias=False)
        self.filter = new_filter(hidden, 3)
        self.project_out = nn.Linear(hidden, hidden, bias=False)

    def forward(self, tokens: Tensor, fused: bool) -> Tensor:
        kernel, projection = load_kernel(), self.project_in(tokens)
        conv = partial(kernel.causal_conv1d_fn, weight=self.filter)
        if fused:
            return self.project_out(conv(projection.mT, fuse=kernel.Gated()).mT)
        b, c, v = projection.chunk(3, dim=-1)
        return self.project_out(c * conv((b * v).mT).mT)


class GatedDeltaNet(nn.Module):
    """It has twice as many heads for its values as for its keys."""

    def __init__(self, hidden: int, delta_rule: Callable[..., tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.sizes, self.delta_rule = (hidden, hidden, 2 * hidden), delta_rule
        heads = 2 * hidden // HEAD_SIZE
        self.project_qkv = nn.Linear(hidden, 4 * hidden, bias=False)
        self.project_gate = nn.Linear(hidden, 2 * hidden, bias=False)
        self.project_rates = nn.Linear(hidden, 2 * heads, bias=False)
        self.filter = new_filter(4 * hidden, 4)
        self.log_decay = nn.Parameter(torch.linspace(-4, 0, heads))
        self.norm = nn.RMSNorm(HEAD_SIZE, eps=1e-6)
        self.project_out = nn.Linear(2 * hidden, hidden, bias=False)

    def qkv(self, tokens: Tensor, fused: bool) -> list[Tensor]:
        """Each is (batch, length, heads, head size)."""
        kernel, x = load_kernel(), self.project_qkv(tokens).mT
        conv = partial(kernel.causal_conv1d_fn, x, self.filter, activation="silu")
        if fused:
            parts = conv(fuse=kernel.Split(self.sizes, l2norm=(HEAD_SIZE, HEAD_SIZE, None)))
            return [part.mT.unflatten(-1, (-1, HEAD_SIZE)) for part in parts]
        q, k, v = (part.unflatten(-1, (-1, HEAD_SIZE)) for part in conv().mT.split(self.sizes, -1))
        return [eager_l2norm(q), eager_l2norm(k), v]

    def forward(self, tokens: Tensor, fused: bool) -> Tensor:
        q, k, v = self.qkv(tokens, fused)
        forgetting, writing = self.project_rates(tokens).chunk(2, dim=-1)
        g = -self.log_decay.float().exp() * F.softplus(forgetting.float())
        values, _ = self.delta_rule(q, k, v, g=g, beta=writing.sigmoid())
        return self.project_out(self.norm(values).flatten(-2) * F.silu(self.project_gate(tokens)))


def delta_rule_for(name: str) -> Callable[..., tuple[Tensor, Tensor]]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule, naive_chunk_gated_delta_rule

    def naive(q: Tensor, k: Tensor, v: Tensor, **rates: Tensor) -> tuple[Tensor, Tensor]:
        q, k = (each.repeat_interleave(2, dim=2) for each in (q, k))
        values, states = naive_chunk_gated_delta_rule(q, k, v, **rates)
        return values.to(v.dtype), states

    return naive if name == "naive" else chunk_gated_delta_rule


def forward(layer: nn.Module, tokens: Tensor, fused: bool) -> dict[str, Tensor]:
    with torch.no_grad():
        return {"output": layer(tokens, fused)}


def step(layer: nn.Module, tokens: Tensor, fused: bool) -> dict[str, Tensor]:
    """The gradient of each leaf. Any fixed `dout` will do, and the tokens have its shape."""
    leaves = {"input": tokens, **dict(layer.named_parameters())}
    gradients = torch.autograd.grad(layer(tokens, fused), list(leaves.values()), tokens.detach())
    return dict(zip(leaves, gradients))


PASSES = {"forward": forward, "step": step}


def compare(run: Callable[[bool], dict[str, Tensor]], on_gpu: bool) -> list[str]:
    """The cells of a row."""
    unfused, fused = run(False), run(True)
    errors = {
        name: float((fused[name].float() - want.float()).norm() / want.float().norm())
        for name, want in unfused.items()
    }
    if not all(error <= TOLERANCE for error in errors.values()):
        sys.exit(f"The fused layer gives other results. Their relative differences: {errors}")
    cells = [f"{max(errors.values()):.1e}"]
    if not on_gpu:
        return cells + ["-"] * 4
    calls = {"unfused": partial(run, False), "fused": partial(run, True)}
    times = medians({name: stream_timer(call) for name, call in calls.items()})
    cells += [f"{time / 1000:.3f}" for time in times.values()]
    return cells + [f"{peak_mebibytes(call):.0f}" for call in calls.values()]


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", choices=["lfm2", "gdn"], default=["lfm2", "gdn"])
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--hidden", type=int, default=2048 if on_gpu else HEAD_SIZE)
    parser.add_argument("--batch", type=int, default=4 if on_gpu else 1)
    parser.add_argument("--length", type=int, default=4096 if on_gpu else 64)
    parser.add_argument(
        "--delta-rule",
        choices=["chunk", "naive"],
        default="chunk" if on_gpu else "naive",
        help="fla's kernels, whose backward on Hopper needs Triton 3.7.1, or its PyTorch reference",
    )
    arguments = parser.parse_args()
    hidden, device = arguments.hidden, "cuda" if on_gpu else "cpu"
    shape = arguments.batch, arguments.length, hidden

    torch.manual_seed(0)
    tokens = torch.randn(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
    hardware = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{hardware}, torch {torch.__version__}, eager, tokens of shape {shape} in bfloat16.\n")
    print("| Layer | Pass | Largest difference | Unfused, ms | Fused | Unfused, MiB | Fused |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in arguments.layers:
        layer: nn.Module
        if name == "lfm2":
            layer = Lfm2Convolution(hidden)
        else:
            layer = GatedDeltaNet(hidden, delta_rule_for(arguments.delta_rule))
        layer.to(device, torch.bfloat16)
        for which in arguments.passes:
            cells = compare(partial(PASSES[which], layer, tokens), on_gpu)
            print(f"| {' | '.join([name, which, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
