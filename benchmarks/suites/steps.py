"""Steps of a whole vLLM, with the plug-in and without, on dummy weights of a model's real size.

The package must be installed, for its entry point. The kernels are still those of the build.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from kernels import get_local_kernel

from .. import timing
from ..harness import Bench, Case
from ..rows import Row, gain_columns, table
from .engines import vllm_module

RUNS = int(os.environ.get("RUNS", 3))  # Each starts its engines anew.
TURNS = 4  # of each engine in a run
CAPTURES = 16  # of a decode's graph. By chance, one's matrix products are 1% slower than another's.
STEPS = {"decode 1": (1, 32), "decode 64": (64, 32), "prefill": (4, 2048)}  # prompts, and tokens
NEW_TOKENS = 4
# Each model's class in transformers, and where it differs from that class's defaults.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "LFM2-1.2B": ("Lfm2", {"hidden_size": 2048, "num_hidden_layers": 16}),
    "Mamba2-1.3B": ("Mamba2", {"hidden_size": 2048, "num_hidden_layers": 48}),
    "Qwen3.5-4B": ("Qwen3_5", {"hidden_size": 2560, "intermediate_size": 9216}),
}
MODELS["LFM2-1.2B"][1].update(full_attn_idxs=[2, 5, 8, 10, 12, 14], conv_dim=2048, block_dim=2048)
MODELS["Mamba2-1.3B"][1].update(num_heads=64, n_groups=1)
MODELS["Qwen3.5-4B"][1].update(tie_word_embeddings=True, mamba_ssm_dtype="float32")
# With these, vLLM needs neither FlashAttention nor FlashInfer, and little of the card's memory.
PORTABLE_SETTINGS = {
    "dtype": "bfloat16",
    "attention_backend": "TRITON_ATTN",
    "gdn_prefill_backend": "triton",
    "gpu_memory_utilization": 0.04,
    "kernel_config": {
        f"enable_{stage}": False
        for stage in ("flashinfer_autotune", "cutedsl_warmup", "jit_warmup")
    },
}


def new_process() -> ProcessPoolExecutor:
    """One that holds a whole engine itself, so that its graphs and launches can be seen."""
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_USE_FLASHINFER_SAMPLER="0")
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@cache
def engine(model: str, build: Path | None) -> Any:
    """Without a build, the plug-in is off."""
    os.environ["CAUSAL_CONV1D_PLUGIN"] = "1" if build else "0"
    settings = PORTABLE_SETTINGS | {"load_format": "dummy", "enable_prefix_caching": False}
    settings |= {"max_num_seqs": 64, "max_model_len": 4096, "max_num_batched_tokens": 8192}
    settings |= {"kv_cache_memory_bytes": 5 << 30, "cudagraph_capture_sizes": [1, 64]}
    with ExitStack() as stack:
        if build:  # before transformers imports the installed package
            sys.modules["causal_conv1d"] = get_local_kernel(build)
            launches = stack.enter_context(sys.modules["causal_conv1d"].routes.record())
        (name, sizes), folder = MODELS[model], stack.enter_context(tempfile.TemporaryDirectory())
        config_class = getattr(import_module("transformers"), f"{name}ForCausalLM").config_class
        config_class(architectures=[f"{name}ForCausalLM"], **sizes).save_pretrained(folder)
        llm = vllm_module("entrypoints.llm").LLM(folder, skip_tokenizer_init=True, **settings)
    if build and not launches:
        raise RuntimeError("the plug-in is off: install the package, or read vLLM's log")
    return llm


@cache
def captures(runner: Any) -> list[dict[Any, torch.cuda.CUDAGraph]]:
    """The engine's own decode graphs by batch, and those of more captures."""
    found = [runner.cudagraph_manager.graphs]
    while len(found) < CAPTURES:
        runner.cudagraph_manager.graphs = {}
        runner.capture_model()
        found.append(runner.cudagraph_manager.graphs)
    return found


def decode_times(runner: Any, generate: timing.Call) -> list[float]:
    """All captures read the inputs that `generate` leaves, so it must hold all requests at once."""
    manager, graphs = runner.cudagraph_manager, captures(runner)
    with mock.patch.object(manager, "run_fullgraph", wraps=manager.run_fullgraph) as run_graph:
        generate()
    ((batch, steps),) = Counter(each.args[0] for each in run_graph.call_args_list).most_common(1)
    if steps != NEW_TOKENS - 1:
        raise RuntimeError(f"{NEW_TOKENS} tokens took {steps} replays of the decode graph")
    return [timing.device_time(each[batch].replay, 4) for each in graphs]


def time_steps(model: str, build: Path | None) -> dict[str, list[float]]:
    """A decode is its CUDA graph, which ends before the logits. A prefill is all its kernels."""
    llm, times = engine(model, build), {}
    (runner,) = llm.collective_rpc(lambda worker: worker.model_runner)
    for step, (count, length) in STEPS.items():
        sampling = vllm_module("sampling_params").SamplingParams(
            max_tokens=1 if step == "prefill" else NEW_TOKENS, temperature=0, ignore_eos=True
        )
        prompts = [{"prompt_token_ids": [3 + index] * length} for index in range(count)]
        run = partial(llm.generate, prompts, sampling, use_tqdm=False)
        times[step] = [timing.busy_time(run, 2)] if step == "prefill" else decode_times(runner, run)
    return times


@cache
def median_times(builds: tuple[Path | None, ...]) -> dict[tuple[Any, ...], float]:
    """A run's engines start and warm up together, and then take turns, there and back."""
    times, engines = defaultdict(list), [(model, build) for model in MODELS for build in builds]
    for run in range(RUNS):
        with ExitStack() as stack:
            processes = {each: stack.enter_context(new_process()) for each in engines}
            for warming in [processes[each].submit(time_steps, *each) for each in engines]:
                warming.result()
            for each in (engines + engines[::-1]) * (TURNS // 2):
                steps = processes[each].submit(time_steps, *each).result()
                print(f"Run {run + 1}, {each[0]} on {each[1] or 'vLLM'}: {steps}", file=sys.stderr)
                for step in steps:
                    times[(*each, step)].append(statistics.fmean(steps[step]))
    return {key: statistics.median(times[key]) for key in times}


def cases(bench: Bench) -> Iterator[Case]:
    builds = {kernel: Path(kernel.__path__[0]) for kernel in bench.builds.values()}

    def contender(model: str, step: str, kernel: Any, _: Any) -> timing.Call:
        return lambda: median_times((*builds.values(), None))[model, builds.get(kernel), step]

    for model in MODELS:
        for step in STEPS:
            ours = partial(contender, model, step)
            peers = {"engine": partial(ours, None)}
            yield Case(f"{model}/{step}", "step", list, ours, peers, timer=lambda calls: calls[0])


def report(rows: list[Row]) -> str:
    return table("Step", {row.name: [row] for row in rows}, gain_columns(rows))
