"""Times the adapters for vLLM and SGLang beside the memory floor and each engine's own kernels.

An engine that is installed gets its launch tables beforehand, and its time is that of its best way.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType, SimpleNamespace

import torch
from compare_fused import agree
from contenders import load_kernel
from engine_workloads import CHAINS, STEPS, Arguments, Step
from fused_contenders import sglang_launch_table, sglang_module
from results import OURS, Row, summary, table_head, table_line
from timing import bandwidth, copies_past_cache, device_timer, host_timer, medians

ENGINE = "the engine"
STATES = "conv_states", "conv_state", "intermediate_conv_window", "retrieve_parent_token"
HOST_TIMED = "vllm-decode-16", "sglang-decode-16"

Function = Callable[..., torch.Tensor]


def adapter(step: Step) -> Function:
    module = import_module(f"{load_kernel().__name__}.engines.{step.engine.lower()}")
    return getattr(module, step.function)


def vllm_module(name: str) -> ModuleType:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # or it probes the network for one
    return import_module(f"vllm.{name}")


def vllm_ways(step: Step, arguments: Arguments) -> list[Function]:
    module = vllm_module("model_executor.layers.mamba.ops.causal_conv1d")
    function = getattr(module, step.function)
    if step.which != "prefill":
        return [function]
    offsets, utils = arguments["query_start_loc"], vllm_module("v1.attention.backends.utils")
    tables = utils.compute_causal_conv1d_metadata(offsets.cpu(), device=offsets.device)
    names = "nums_dict", "batch_ptr", "token_chunk_offset_ptr"
    return [partial(function, metadata=SimpleNamespace(**dict(zip(names, tables))))]


def sglang_ways(step: Step, arguments: Arguments) -> list[Function]:
    function = getattr(sglang_module("mamba.causal_conv1d_triton"), step.function)
    if step.which != "prefill":
        return [function]
    table = sglang_launch_table(step.lengths, arguments["x"].device)
    return [function, partial(function, block_table=table)]


WAYS = {"vLLM": vllm_ways, "SGLang": sglang_ways}


def does_the_same(ours: Function, theirs: Function, draw: Callable[[], Arguments]) -> bool:
    """States must be equal. Outputs are only close, as the engines round each product."""
    first, second = draw(), draw()
    return agree([ours(**first)], [theirs(**second)]) and all(
        torch.equal(first[name], second[name]) for name in STATES if name in first
    )


def measure(step: Step, has_engine: bool, bytes_per_us: float | None) -> Row:
    """Device time, or with no bandwidth host time."""
    count = copies_past_cache(step.bytes_moved) if bytes_per_us else 1
    copies = [step.draw("cuda", seed) for seed in range(count)]
    ways = WAYS[step.engine](step, copies[0]) if has_engine else []
    if not all(does_the_same(adapter(step), way, partial(step.draw, "cuda", 0)) for way in ways):
        sys.exit(f"{step.engine} gives other results on {step.name}")
    timer = device_timer if bytes_per_us else host_timer
    functions = {OURS: adapter(step), **{str(index): way for index, way in enumerate(ways)}}
    times = medians(
        {name: timer([partial(f, **copy) for copy in copies]) for name, f in functions.items()}
    )
    best = {OURS: times.pop(OURS)} | ({ENGINE: min(times.values())} if ways else {})
    if not bytes_per_us:
        return Row(step.name, "host", None, best)
    return Row(step.name, step.which, step.bytes_moved / bytes_per_us, best)


def launches_of(step: Step, device: str) -> list[str]:
    with load_kernel().routes.record(device) as launches:
        adapter(step)(**step.draw(device, 0))
    return [launch.kernel for launch in launches]


def head() -> str:
    titles, rule = table_head([OURS, ENGINE.capitalize()]).splitlines()
    return f"{titles} Ratio | Our launches |\n{rule}---:|---|"


def line(row: Row, launches: list[str]) -> str:
    ratio = f"{row.times[ENGINE] / row.times[OURS]:.2f}" if ENGINE in row.times else "-"
    return f"{table_line(row, [OURS, ENGINE])} {ratio} | {', '.join(launches)} |"


def main() -> None:
    installed = [engine for engine in WAYS if find_spec(engine.lower())]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], help="names, or patterns like 'vllm*'")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=installed,
        default=installed,
        help="of those that are installed",
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")

    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    bytes_per_us = bandwidth()
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}, "
        f"{bytes_per_us / 1e6:.2f} TB/s. Times are in µs.\n\n{head()}"
    )
    steps = [
        step for step in STEPS + CHAINS if any(fnmatch(step.name, each) for each in arguments.only)
    ]
    plan: list[tuple[Step, float | None]] = [(step, bytes_per_us) for step in steps]
    plan += [(step, None) for step in steps if step.name in HOST_TIMED]
    rows = []
    for step, speed in plan:
        rows.append(measure(step, step.engine in arguments.peers, speed))
        print(line(rows[-1], launches_of(step, "cuda")), flush=True)
    chains = [row for row in rows if row.which == "chain"]
    print(f"\n{summary([row for row in rows if row not in chains], [ENGINE])}")
    if line_of_chains := summary(chains, [ENGINE]):
        print(f"{line_of_chains} These are SGLang's chains.")
    print("- The convolution is about 2% of a server's GPU time, so a whole server gains little.")


if __name__ == "__main__":
    main()
