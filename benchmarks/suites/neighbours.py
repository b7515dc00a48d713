"""vLLM's decode and drafts between their real neighbours: a layer's projections and recurrence.

Timed back to back with itself, a kernel hides what its way of launching costs the others.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ..harness import Bench, Case
from ..timing import Call, device_timer
from ..workload import Workload
from . import engines
from .engines import Arguments, EngineCall, vllm_module

# Computes a layer's 2-D output from the convolution's.
Recurrence = Callable[[Tensor], Tensor]
normal = partial(torch.randn, dtype=torch.bfloat16)


def gate(_: Tensor, conv: Arguments) -> Recurrence:
    return normal(conv["x"].shape).mul


def state_space(slots: Tensor, conv: Arguments) -> Recurrence:
    tokens, heads = slots.numel(), (64, 64)
    state, out = normal(1 + tokens, *heads, 128), normal(tokens, *heads)
    dt, skip = normal(tokens, 64, 1).expand_as(out), normal(64, 1).expand(heads)
    decay = -torch.ones(64, 1, 1).expand(*heads, 128)
    options = {"dt_softplus": True, "state_batch_indices": slots, "out": out}
    options["cu_seqlens"] = conv.get("query_start_loc")
    options["num_accepted_tokens"] = conv.get("num_accepted_tokens")
    update = vllm_module("model_executor.layers.mamba.ops.mamba_ssm").selective_state_update

    def run(mixed: Tensor) -> Tensor:
        x, b, c = mixed.split([4096, 128, 128], 1)
        update(state, x.view_as(out), dt, decay, b, c, skip, skip, **options)
        return out.flatten(1)

    return run


def delta_rule(slots: Tensor, conv: Arguments) -> Recurrence:
    layer = vllm_module("model_executor.layers.mamba.gdn.qwen_gdn_linear_attn")
    tokens = slots.numel()
    state, out = torch.randn(1 + tokens, 32, 128, 128), normal(tokens, 32, 128)
    gates = *normal(2, tokens, 32), torch.zeros(32), normal(32)
    if "query_start_loc" in conv:
        indices = slots, conv["query_start_loc"], conv["num_accepted_tokens"]
        others = *indices, state, normal(out.shape), normal(128), out
        update = partial(layer.fused_mtp_decode_impl(), enable_pdl=True)
    else:
        others = 128**-0.5, state, out[:, None], slots[:, 0], True
        update = layer.fused_recurrent_gated_delta_rule_packed_decode

    def run(mixed: Tensor) -> Tensor:
        update(mixed, *gates, *others)
        return out.flatten(1)

    return run


# The convolution, the hidden size and the recurrence.
LAYERS = {
    "LFM2": (replace(engines.LAYER, channels=2048, pitch=6144, width=3), 2048, gate),
    "Mamba2": (replace(engines.LAYER, channels=4352, pitch=8512), 2048, state_space),
    "Qwen3.5": (engines.LAYER, 2560, delta_rule),
}


def draw(call: EngineCall, layer: Workload, hidden: int, recurrence: Any) -> tuple[Any, ...]:
    """The convolution's arguments, and what runs before and after it."""
    conv, tokens = call.draw(layer), sum(call.lengths)
    conv["activation"] = None if recurrence is gate else "silu"
    conv["enable_pdl"] = recurrence is delta_rule and call.which == "drafts"  # as vLLM sets it
    projected = conv["x"].as_strided((tokens, layer.pitch), (layer.pitch, 1), 0)
    weight = normal(layer.pitch, hidden) / hidden**0.5
    before = partial(torch.mm, normal(tokens, hidden), weight.T, out=projected)
    run = recurrence(1 + torch.arange(tokens).int().view(len(call.lengths), -1), conv)
    out_weight = normal(hidden, run(conv["x"]).shape[1])
    return conv, before, lambda mixed: run(mixed) @ out_weight.T


def in_its_layer(contender: Callable[..., Call], *arguments: Any) -> Call:
    *build, (conv, before, after) = arguments
    convolve = contender(*build, conv)
    return lambda: (before(), after(convolve()))


def cases(_: Bench) -> Iterator[Case]:
    for name, which, batch in product(LAYERS, ("decode", "drafts"), (1, 64)):
        layer, hidden, _ = LAYERS[name]
        call = EngineCall("vLLM", which, "", (1 if which == "decode" else engines.DRAFTS,) * batch)
        yield Case(
            f"{name} {which}/{batch}",
            which,
            partial(draw, call, *LAYERS[name]),
            partial(in_its_layer, partial(engines.adapter, call)),
            {"engine": partial(in_its_layer, partial(engines.engine, call))},
            bytes_moved=layer.pitch * hidden * layer.dtype.itemsize,  # the first projection's
            timer=lambda calls: device_timer([*calls] * 8),
        )
