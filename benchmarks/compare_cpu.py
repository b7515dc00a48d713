"""Times the CPU backend beside eager PyTorch, torch.compile and a bare SiLU.

Prints a Markdown table and its summary. Build first: python scripts/build.py
"""

from __future__ import annotations

import argparse
import ctypes
import os
import platform
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

import torch
import torch._functorch.config
import torch.nn.functional as F
from kernels import get_kernel
from torch import Tensor

Call = Callable[[], object]

REPO_ID = "kernels-community/causal-conv1d"
DTYPES = [torch.float32, torch.bfloat16]
LAYOUTS = ["CF", "CL"]  # of x, or in decode of the state
# (batch, channels, length), width, activation
SEQUENCES = [((1, 4096, 896), 4, "silu"), ((4, 1792, 2048), 4, "silu"), ((2, 2048, 1024), 3, None)]
DECODES = [(1, 8192), (32, 8192)]
LONG_INPUT = (1, 1024, 16384)


class Row(NamedTuple):
    kind: str
    label: str
    seconds: dict[str, float]

    def ratio(self, peer: str) -> float:
        return self.seconds[peer] / self.seconds["ours"]


def eager(x: Tensor, weight: Tensor, bias: Tensor, activation: str | None) -> Tensor:
    out = F.conv1d(x, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight))
    out = out[..., : x.shape[2]]
    return F.silu(out) if activation else out


def shifted_products(x: Tensor, weight: Tensor, bias: Tensor, activation: str | None) -> Tensor:
    """The form that torch.compile fuses into one loop."""
    padded = F.pad(x, (weight.shape[1] - 1, 0))
    out = bias[:, None]
    for tap in range(weight.shape[1]):
        out = out + weight[:, tap, None] * padded[..., tap : tap + x.shape[2]]
    return F.silu(out) if activation else out


def decode_step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    state.copy_(torch.cat([state[..., 1:], x[..., None]], dim=-1))
    return F.silu((state * weight).sum(-1) + bias)


def random(shape: tuple[int, ...], dtype: torch.dtype, layout: str = "CF") -> Tensor:
    if layout == "CF":
        return torch.randn(shape, dtype=dtype)
    return torch.randn(shape[0], shape[2], shape[1], dtype=dtype).mT


def random_filter(channels: int, width: int, dtype: torch.dtype) -> list[Tensor]:
    return [random((channels, width), dtype), random((channels,), dtype)]


def describe(shape: tuple[int, ...], dtype: torch.dtype, layout: str) -> str:
    return f"{layout}{shape} {str(dtype).removeprefix('torch.')}"


def measure(calls: dict[str, Call], rounds: int = 5, budget: float = 0.02) -> dict[str, float]:
    """Each call's median time. They take turns, so that a busy spell slows them all."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call()
    for _, name in product(range(rounds), calls):
        spent, count = 0.0, 0
        while spent < budget:
            start = time.perf_counter()
            calls[name]()
            spent += time.perf_counter() - start
            count += 1
        samples[name].append(spent / count)
    return {name: statistics.median(values) for name, values in samples.items()}


def compiled(function: Callable) -> Callable:
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)


def sequence_rows(conv: Callable, with_compile: bool) -> Iterator[Row]:
    for (shape, width, activation), dtype, layout in product(SEQUENCES, DTYPES, LAYOUTS):
        inputs = [random(shape, dtype, layout), *random_filter(shape[1], width, dtype)]
        label = describe(shape, dtype, layout) + f", W = {width}" + (", SiLU" if activation else "")
        functions: dict[str, Callable] = {"ours": conv, "eager": eager}
        if with_compile:
            functions["compile"] = compiled(shifted_products)
        calls: dict[str, Call] = {
            name: partial(function, *inputs, activation=activation)
            for name, function in functions.items()
        }
        if activation:
            calls["F.silu"] = partial(F.silu, inputs[0])
        yield Row("forward", label, measure(calls))

        leaves = [tensor.requires_grad_() for tensor in inputs]
        dout = random(shape, dtype, layout)
        calls = {
            name: partial(torch.autograd.grad, calls[name](), leaves, dout, retain_graph=True)  # type: ignore[arg-type]
            for name in functions
        }
        yield Row("backward", label, measure(calls))


def decode_rows(update: Callable, with_compile: bool) -> Iterator[Row]:
    for shape, dtype, layout in product(DECODES, DTYPES, LAYOUTS):
        state = random((*shape, 4), dtype, layout)
        inputs = [random(shape, dtype), state, *random_filter(shape[1], 4, dtype)]
        functions: dict[str, Callable] = {
            "ours": partial(update, activation="silu"),
            "eager": decode_step,
        }
        if with_compile:
            functions["compile"] = compiled(decode_step)
        calls: dict[str, Call] = {name: partial(call, *inputs) for name, call in functions.items()}
        yield Row("decode", describe((*shape, 4), dtype, layout), measure(calls))


def peak_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def extra_memory(conv: Callable) -> float:
    """The most that a forward and backward pass take beyond their results, as a share of x.

    It reads the process's peak, so it has to run first and to free nothing.
    """

    def run(shape: tuple[int, ...], dtype: torch.dtype, layout: str) -> float:
        x, dout = random(shape, dtype, layout), random(shape, dtype, layout)
        leaves = [tensor.requires_grad_() for tensor in (x, *random_filter(shape[1], 4, dtype))]
        before = peak_bytes()
        out = conv(*leaves, activation="silu")
        results = [out, *torch.autograd.grad(out, leaves, dout)]
        kept.append([x, dout, results])
        return (peak_bytes() - before - sum(result.nbytes for result in results)) / x.nbytes

    kept: list[object] = []
    run((1, 1024, 256), torch.float32, "CF")  # starts the threads and loads the code
    return max(run(LONG_INPUT, dtype, layout) for dtype, layout in product(DTYPES, LAYOUTS))


def keep_freed_memory() -> None:
    """Otherwise glibc unmaps some results, and page faults swamp whichever call comes next."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def summary(rows: list[Row], memory: float) -> Iterator[tuple[str, str]]:
    for kind in ("forward", "backward", "decode"):
        mean = statistics.geometric_mean(row.ratio("eager") for row in rows if row.kind == kind)
        yield f"{kind.title()}: speed over eager's", f"{mean:.1f}x, geometric mean"
    if "compile" in rows[0].seconds:
        worst = min(row.ratio("compile") for row in rows)
        yield "Speed over `torch.compile`'s", f"{worst:.2f}x at worst"
    worst = max(1 / row.ratio("F.silu") for row in rows if "F.silu" in row.seconds)
    yield "Forward with SiLU: time over a bare `F.silu`'s", f"{worst:.2f}x at worst"
    yield "Memory beyond the results, as a share of `x`", f"{memory:.1%} at worst"


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch._functorch.config.donated_buffer = False  # a backward is timed by running it again
    os.environ.setdefault("LOCAL_KERNELS", f"{REPO_ID}={Path(__file__).parents[1]}")
    kernel = get_kernel(REPO_ID, version=3, backend="cpu")
    if kernel.backend_for("cpu") != "cpu":
        sys.exit("This build has no CPU library: run python scripts/build.py --backend cpu")

    memory = extra_memory(kernel.causal_conv1d_fn)
    keep_freed_memory()
    level = torch.backends.cpu.get_cpu_capability()
    print(f"{processor()}, {level}, {args.threads} threads, torch {torch.__version__}. In µs.\n")
    columns = ["ours", "F.silu", "eager", "compile"]
    print("| Pass | Input | Ours | `F.silu` | Eager | `torch.compile` |\n|---|---|" + "--:|" * 4)
    rows = []
    for row in chain(
        sequence_rows(kernel.causal_conv1d_fn, not args.no_compile),
        decode_rows(kernel.causal_conv1d_update, not args.no_compile),
    ):
        rows.append(row)
        cells = [f"{row.seconds[c] * 1e6:,.0f}" if c in row.seconds else "" for c in columns]
        print(f"| {row.kind} | {row.label} | {' | '.join(cells)} |", flush=True)
    print("\n| Summary | Measured |\n|---|---|")
    for figure, measured in summary(rows, memory):
        print(f"| {figure} | {measured} |")


if __name__ == "__main__":
    main()
