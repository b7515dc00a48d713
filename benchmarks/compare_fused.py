"""Times the fused blocks beside the memory floor, the written-out code and the installed peers.

A step is the forward and the backward, through autograd.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial

import torch
from contenders import Call, load_kernel
from fused_contenders import Contender, Run, fused, installed_peers
from fused_workloads import SERVING, TRAINING, Block, Inputs
from results import OURS, Row, summary, table_head, table_line
from timing import bandwidth, copies_past_cache, device_timer, medians, peak_mebibytes

SUITES = {"training": TRAINING, "serving": SERVING, "all": TRAINING + SERVING}


def step(run: Run, inputs: Inputs, douts: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    tokens, weight = (each.detach().requires_grad_() for each in (inputs.tokens, inputs.weight))
    outs = run(replace(inputs, tokens=tokens, weight=weight))
    return torch.autograd.grad(outs, (tokens, weight), douts)


def draw(block: Block, which: str, device: str) -> tuple[Inputs, list[torch.Tensor]]:
    """The inputs, and for a step the outputs' gradients."""
    inputs = block.draw(device)
    shapes = [(block.batch, block.length, size) for size in block.sizes if which == "step"]
    return inputs, [inputs.tokens.new_empty(shape).normal_() for shape in shapes]


def call_of(run: Run, inputs: Inputs, douts: Sequence[torch.Tensor]) -> Call:
    return partial(step, run, inputs, douts) if douts else partial(run, inputs)


def results_of(run: Run, inputs: Inputs, douts: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """On a pool of ones, as timing a contender changes the drawn one."""
    pool = None if inputs.pool is None else torch.ones_like(inputs.pool)
    return call_of(run, replace(inputs, pool=pool), douts)()


def agree(results: Sequence[torch.Tensor], wanted: Sequence[torch.Tensor]) -> bool:
    """Loosely, as the peers round in other places. It shows that each does the same job."""
    return all(
        got.shape == want.shape and (got - want).float().norm() <= 0.02 * want.float().norm()
        for got, want in zip(results, wanted, strict=True)
    )


def measure(
    block: Block, which: str, contenders: dict[str, Contender], bytes_per_us: float
) -> tuple[Row, str]:
    """Also returns the block's line in the table of memory."""
    torch.compiler.reset()  # or the blocks together pass the limit on recompilations
    moved, where = block.bytes_moved(which), f"{block.name} {which}"
    copies = [draw(block, which, "cuda") for _ in range(copies_past_cache(moved))]
    with load_kernel().routes.record() as launches:
        wanted = results_of(fused(block), *copies[0])
    timers, peaks = {}, dict.fromkeys(contenders, "-")
    for name, contender in contenders.items():
        try:
            if run := contender(block):
                if not agree(results_of(run, *copies[0]), wanted):
                    print(f"{name} gives other results on {where}", file=sys.stderr)
                calls = [call_of(run, *copy) for copy in copies]
                peaks[name] = f"{peak_mebibytes(calls[0]):.0f}"
                timers[name] = device_timer(calls)
        except Exception as error:
            if name == OURS:
                raise
            print(f"{name} failed on {where}: {error!r:.200}", file=sys.stderr)
    kernels = ", ".join(launch.kernel for launch in launches)
    memory = f"| {' | '.join([block.name, which, *peaks.values(), kernels])} |"
    return Row(block.name, which, moved / bytes_per_us, medians(timers)), memory


def main() -> None:
    peers = installed_peers()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="all")
    parser.add_argument("--only", nargs="+", default=["*"], help="names, or patterns like 'split*'")
    parser.add_argument(
        "--peers", nargs="*", choices=peers, default=peers, help="of those that are installed"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")

    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    contenders = {OURS: fused, **{name: peers[name] for name in arguments.peers}}
    names, bytes_per_us = list(contenders), bandwidth()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"{bytes_per_us / 1e6:.2f} TB/s. Times are in µs.\n\n{table_head(names)}"
    )
    rows, memory_lines = [], []
    for block in SUITES[arguments.suite]:
        if any(fnmatch(block.name, pattern) for pattern in arguments.only):
            for which in block.passes:
                row, memory = measure(block, which, contenders, bytes_per_us)
                rows.append(row)
                memory_lines.append(memory)
                print(table_line(row, names), flush=True)
    print(f"\n{summary(rows, names[1:])}\n\nPeak memory beyond the inputs, in MiB.\n")
    print(f"| Workload | Pass | {' | '.join(names)} | Our launches |")
    print(f"|---|---|{'---:|' * len(names)}---|", *memory_lines, sep="\n")


if __name__ == "__main__":
    main()
