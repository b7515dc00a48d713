"""The fused blocks, beside the same steps written out around this kernel or a peer's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ..harness import Bench, Case, results_agree
from ..timing import Call
from ..workload import HEAD_SIZE, Inputs, Peer, Workload, call_of, cases_of, function_and_options
from .convolution import compiled, fla_module, fla_packing
from .engines import BATCHES, PROMPTS, on_pool, sglang_launch_table, sglang_module

bare = partial(Workload, has_bias=False, packing="cu_seqlens")
GATED = bare("gated", 4, 2048, 4096, fusion="gated", width=3, activation=None)
RESIDUAL = bare("residual", 4, 4096, 4096, fusion="residual", activation=None)
SPLIT = bare("split", 4, 8192, 4096, fusion="split")


def documents(workload: Workload, packing: str) -> Workload:
    name = f"{workload.name}, {packing}"
    return replace(workload, name=name, batch=1, length=16384, packing=packing).packed(24)


def served(block: Workload, engine: str) -> Iterator[Workload]:
    name = f"{block.name} {{}}, {engine}'s pool/{{}}".format
    for size, lengths in PROMPTS.items():
        yield replace(on_pool(block, engine, lengths), name=name("prefill", size))
    for batch in BATCHES:
        ones = on_pool(block, engine, (1,) * batch)
        yield replace(ones, name=name("decode", batch), batch=batch, length=1, lengths=())


TRAINING = [
    GATED,
    RESIDUAL,
    SPLIT,
    replace(GATED, name="gated, W=7", width=7),
    *(documents(workload, "cu_seqlens") for workload in (GATED, RESIDUAL, SPLIT)),
    *(documents(workload, "seq_idx") for workload in (GATED, SPLIT)),
]
SERVING = [
    each
    for engine in ("SGLang", "vLLM")
    for workload in (replace(SPLIT, pitch=12288), GATED)
    for each in served(workload, engine)
]

# As in models, the written-out steps take and give tensors of (batch, length, channels).
Steps = Callable[[Tensor, Tensor], Sequence[Tensor]]
Convolve = Callable[[Workload, Inputs, Tensor, Tensor], Tensor]


def l2norm(heads: Tensor) -> Tensor:
    """Eager models use fla's kernel, where the formula would take six."""
    if not torch.compiler.is_compiling() and heads.is_cuda and find_spec("fla"):
        return fla_module("modules.norm.l2norm").l2norm(heads)
    wide = heads.float()
    return (wide * (wide.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(heads.dtype)


def written_out(
    convolve: Convolve, workload: Workload, inputs: Inputs, tokens: Tensor, weight: Tensor
) -> Sequence[Tensor]:
    if workload.fusion == "gated":
        b, c, v = tokens.chunk(3, -1)
        return [c * convolve(workload, inputs, b * v, weight)]
    y = convolve(workload, inputs, tokens, weight)
    if workload.fusion == "residual":
        return [tokens + y]
    q, k, v = y.split(list(workload.qkv_sizes), -1)
    q, k = (l2norm(part.unflatten(-1, (-1, HEAD_SIZE))).flatten(-2) for part in (q, k))
    return [q.contiguous(), k.contiguous(), v.contiguous()]


def token_major(steps: Steps, workload: Workload, which: str, inputs: Inputs) -> Call:
    def function(x: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return [out.mT for out in steps(x.mT, weight)]

    return call_of(function, workload, which, x=inputs.x, weight=inputs.weight)


def around(convolve: Convolve, compiles: bool) -> Peer:
    def peer(workload: Workload, which: str, inputs: Inputs) -> Call:
        steps = (compiled if compiles else partial)(written_out, convolve, workload)
        return token_major(partial(steps, inputs), workload, which, inputs)

    return peer


def unfused(kernel: ModuleType) -> dict[str, Peer]:
    def convolve(workload: Workload, inputs: Inputs, tokens: Tensor, weight: Tensor) -> Tensor:
        function, options = function_and_options(workload, kernel, inputs)
        return function(tokens.mT, weight=weight, **options).mT

    return {"unfused": around(convolve, False), "unfused-compiled": around(convolve, True)}


def shifted_products(workload: Workload, inputs: Inputs, tokens: Tensor, weight: Tensor) -> Tensor:
    history, ids = workload.history, inputs.seq_idx
    padded, total = F.pad(tokens, (0, 0, history, 0)), tokens.new_zeros((), dtype=torch.float32)
    for tap in range(workload.width):
        shifted = padded[:, tap : tap + workload.length]
        if ids is not None:
            counts = F.pad(ids, (history, 0))[:, tap : tap + workload.length] == ids
            shifted = torch.where(counts[..., None], shifted, 0)
        total = total + weight[:, tap].float() * shifted
    return (F.silu(total) if workload.activation else total).to(tokens.dtype)


def fla(workload: Workload, which: str, inputs: Inputs) -> Call | None:
    if not find_spec("fla") or not inputs.x.is_cuda:
        return None
    options = {"activation": workload.activation, **fla_packing(workload.lengths)}
    function = partial(fla_module("modules.causal_conv1d").causal_conv1d, **options)
    if workload.fusion == "residual":  # It fuses this one.
        return token_major(lambda x, w: function(x, w, residual=x)[:1], workload, which, inputs)
    return around(lambda _, __, x, w: function(x, w)[0], False)(workload, which, inputs)


def sglang_gated(workload: Workload, inputs: Inputs, x: Tensor, weight: Tensor) -> list[Tensor]:
    module = sglang_module("mamba.lfm_short_conv")
    shared = *x.flatten(0, 1).chunk(3, -1), weight, inputs.state
    if not workload.lengths:
        return [module.fused_lfm_short_conv_decode(*shared, inputs.slots)[:, None]]
    indices = inputs.cu_seqlens, inputs.slots, inputs.resumed
    return [module.fused_lfm_short_conv_prefill(*shared, *indices, max(workload.lengths))[None]]


def sglang_split(workload: Workload, inputs: Inputs, x: Tensor, weight: Tensor) -> list[Tensor]:
    """Its Triton convolution, then one kernel that splits and normalises."""
    module, x, pool = sglang_module("mamba.causal_conv1d_triton"), x.flatten(0, 1), inputs.state
    if workload.lengths:
        indices = inputs.cu_seqlens, list(workload.lengths), inputs.slots, inputs.resumed
        table = sglang_launch_table(workload.lengths)
        y = module.causal_conv1d_fn(
            x.T, weight, None, pool, *indices, workload.activation, block_table=table
        ).T
    else:
        options = {"activation": workload.activation, "conv_state_indices": inputs.slots}
        y = module.causal_conv1d_update(x, pool, weight, **options)
    parts = sglang_module("attention.triton_gdn_fused_proj").fused_qkv_split_gdn_prefill(
        y, *(size // HEAD_SIZE for size in workload.qkv_sizes), *[HEAD_SIZE] * 3, normalize_qk=True
    )
    return [part.view(workload.batch, workload.length, -1) for part in parts]


def sglang(workload: Workload, which: str, inputs: Inputs) -> Call | None:
    if not find_spec("sglang") or workload.pool_channel_last:
        return None
    steps = sglang_gated if workload.fusion == "gated" else sglang_split
    return token_major(partial(steps, workload, inputs), workload, which, inputs)


def training(bench: Bench) -> Iterator[Case]:
    peers = unfused(bench.kernel) | {"torch.compile": around(shifted_products, True), "fla": fla}
    return cases_of(TRAINING, peers, agree=results_agree, tracks_memory=True)


def serving(bench: Bench) -> Iterator[Case]:
    peers = unfused(bench.kernel) | {"SGLang": sglang}
    return cases_of(SERVING, peers, agree=results_agree, tracks_memory=True)
