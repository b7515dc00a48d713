"""The calls of vLLM and SGLang in a Qwen3-Next layer: our adapters beside their own kernels."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, product
from types import ModuleType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch

from ..harness import Bench, Case, Outcome, results_agree
from ..timing import Call, Timer, host_timer
from ..workload import Workload

PROMPTS = {"4x2048": (2048,) * 4, "1x512": (512,), "mixed": (1,) * 96 + (1900, 37, 411, 5, 1647)}
BATCHES = 1, 16, 64, 256
LAYER = Workload("", 1, 8192, 1, pitch=12288, has_bias=False, packing="cu_seqlens")
DRAFTS, HISTORY = 4, LAYER.history
FIRST_CHILD, NEXT_SIBLING = (1, 3, -1, -1), (-1, 2, -1, -1)
STATES = "conv_states", "conv_state", "intermediate_conv_window", "retrieve_parent_token"

Arguments = dict[str, Any]


def on_pool(workload: Workload, engine: str, lengths: tuple[int, ...], spare: int = 0) -> Workload:
    """A prefill of these sequences, in an engine's pool whose slots have `spare` more columns."""
    shape = {"batch": 1, "length": sum(lengths), "lengths": lengths}
    pool = {"pool": 2 * len(lengths), "state_columns": workload.history + spare}
    return replace(workload, **shape, **pool, pool_channel_last=engine == "vLLM")


class EngineCall(NamedTuple):
    engine: Literal["vLLM", "SGLang"]
    which: Literal["prefill", "decode", "drafts", "tree"]
    size: str
    lengths: tuple[int, ...]  # of the sequences

    @property
    def function(self) -> str:
        return "causal_conv1d_fn" if self.which == "prefill" else "causal_conv1d_update"

    @property
    def spare_columns(self) -> int:
        return DRAFTS - 1 if self.which == "drafts" else 0

    @property
    def bytes_moved(self) -> int:
        """A call reads each slot's history, and writes all its columns."""
        windows = DRAFTS * HISTORY if self.which == "tree" else 0
        columns = len(self.lengths) * (2 * HISTORY + self.spare_columns + windows)
        return (2 * sum(self.lengths) + columns) * LAYER.channels * LAYER.dtype.itemsize

    def draw(self, layer: Workload | None = None) -> Arguments:
        """The keyword arguments of the engine's function."""
        drawn = on_pool(layer or LAYER, self.engine, self.lengths, self.spare_columns).draw()
        x, count = drawn.x[0].T, len(self.lengths)
        normal = partial(torch.randn, dtype=LAYER.dtype)
        indices = partial(torch.tensor, dtype=torch.int32)
        # Small weights keep x finite, though vLLM's update overwrites it in every replay.
        named = {"weight": drawn.weight / 8, "bias": None, "activation": "silu"}
        if self.which in ("prefill", "drafts"):
            named.update(query_start_loc=drawn.cu_seqlens)
        if self.which == "prefill":
            named.update({"seq_lens_cpu": list(self.lengths)} if self.engine == "SGLang" else {})
            named.update(cache_indices=drawn.slots, has_initial_state=drawn.resumed)
            return named | {"x": x.T, "conv_states": drawn.state}
        named.update(x=x, conv_state=drawn.state, conv_state_indices=drawn.slots)
        if self.which == "drafts":
            accepted = indices([1 + row % DRAFTS for row in range(count)])
            named.update(num_accepted_tokens=accepted, max_query_len=DRAFTS)
        if self.which == "tree":
            named.update(
                x=x.unflatten(0, (count, DRAFTS)).mT,
                intermediate_state_indices=indices(range(count)),
                intermediate_conv_window=normal(count, DRAFTS, LAYER.channels, HISTORY),
                retrieve_next_token=indices([FIRST_CHILD] * count),
                retrieve_next_sibling=indices([NEXT_SIBLING] * count),
                retrieve_parent_token=indices([[-1] * DRAFTS] * count),
            )
        return named


def calls_of(engine: Literal["vLLM", "SGLang"], drafts: Any) -> Iterator[EngineCall]:
    yield from (EngineCall(engine, "prefill", *prompt) for prompt in PROMPTS.items())
    for which, batch in product(("decode", drafts), BATCHES):
        yield EngineCall(engine, which, str(batch), (1 if which == "decode" else DRAFTS,) * batch)


CALLS = [*calls_of("vLLM", "drafts"), *calls_of("SGLang", "tree")]


def vllm_module(name: str) -> ModuleType:
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")  # or it probes the network for one
    return import_module(f"vllm.{name}")


def sglang_module(name: str, package: str = "kernels.ops") -> ModuleType:
    os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")  # or it probes the network for one
    return import_module(f"sglang.{package}.{name}")


@cache
def vllm_launch_tables(lengths: tuple[int, ...]) -> SimpleNamespace:
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    compute = vllm_module("v1.attention.backends.utils").compute_causal_conv1d_metadata
    names = "nums_dict", "batch_ptr", "token_chunk_offset_ptr"
    return SimpleNamespace(**dict(zip(names, compute(offsets, device=torch.device("cuda")))))


@cache
def sglang_launch_table(lengths: tuple[int, ...]) -> torch.Tensor:
    """The sequence and the chunk of each block of its prefill."""
    size = sglang_module("mamba.causal_conv1d_triton").CAUSAL_CONV1D_FWD_BLOCK_M
    counts = enumerate(-(-length // size) for length in lengths)
    chunks = [(sequence, chunk) for sequence, count in counts for chunk in range(count)]
    return torch.tensor(chunks, dtype=torch.int32, device="cuda")


def adapter(call: EngineCall, kernel: ModuleType, arguments: Arguments) -> Call:
    module = getattr(kernel.engines, call.engine.lower())
    return partial(getattr(module, call.function), **arguments)


def engine(call: EngineCall, arguments: Arguments) -> Call | None:
    if not find_spec(call.engine.lower()):
        return None
    if call.engine == "SGLang":
        module = sglang_module("mamba.causal_conv1d_triton")
    else:
        module = vllm_module("model_executor.layers.mamba.ops.causal_conv1d")
        if call.which == "prefill":
            arguments = arguments | {"metadata": vllm_launch_tables(call.lengths)}
    return partial(getattr(module, call.function), **arguments)


def other_way(call: EngineCall, arguments: Arguments) -> Call | None:
    """SGLang's prefill may get a launch table, and its decode has a CUDA kernel too."""
    if call.engine != "SGLang" or call.which == "tree" or not find_spec("sglang"):
        return None
    if call.which == "decode":
        module = sglang_module("causal_conv1d", "srt.layers.attention.mamba")
        return partial(module.causal_conv1d_update, **arguments)
    return engine(call, arguments | {"block_table": sglang_launch_table(call.lengths)})


def agree(got: Outcome, wanted: Outcome) -> bool:
    """States must be equal. Outputs are only close, as the engines round each product."""
    return results_agree(got, wanted) and all(
        torch.equal(got.inputs[name], wanted.inputs[name]) for name in STATES if name in got.inputs
    )


def serving_timer(calls: Sequence[Call]) -> Timer:
    """Host time with autograd off, as it is in an engine."""
    return torch.no_grad()(host_timer(calls))


def cases(_: Bench) -> Iterator[Case]:
    for call in CALLS:
        name = f"{call.engine} {call.which}/{call.size}"
        ways = {"engine": engine, "engine (its other way)": other_way}
        ours, peers = partial(adapter, call), {way: partial(ways[way], call) for way in ways}
        case = Case(name, call.which, call.draw, ours, peers, call.bytes_moved, agree=agree)
        yield case
        if (call.which, call.size) == ("decode", "16"):
            yield replace(case, name=f"host/{call.engine}", bytes_moved=0, timer=serving_timer)
