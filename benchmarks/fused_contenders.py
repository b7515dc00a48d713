"""Ways to run a block: fused, written out around this kernel, and by the peers.

Each turns a block into a function of its `Inputs`, or gives None if it doesn't serve the block.
The function returns dense, token-major outputs.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from contenders import load_kernel
from fused_workloads import HEAD_SIZE, Block, Inputs
from torch import Tensor

Run = Callable[[Inputs], Sequence[Tensor]]
Contender = Callable[[Block], "Run | None"]


def l2norm(heads: Tensor) -> Tensor:
    wide = heads.float()
    return (wide * (wide.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(heads.dtype)


def eager_l2norm(heads: Tensor) -> Tensor:
    """Eager models use fla's kernel, where `l2norm` would take six."""
    has_fla = heads.is_cuda and find_spec("fla")
    return import_module("fla.modules.norm.l2norm").l2norm(heads) if has_fla else l2norm(heads)


def around(
    block: Block,
    conv: Callable[[Inputs, Tensor], Tensor],
    norm: Callable[[Tensor], Tensor] = l2norm,
) -> Run:
    """The block's steps, written out around a convolution of token-major tensors."""

    def run(inputs: Inputs) -> Sequence[Tensor]:
        if block.fusion == "gated":
            b, c, v = inputs.tokens.chunk(3, -1)
            return [c * conv(inputs, b * v)]
        y = conv(inputs, inputs.tokens)
        if block.fusion == "residual":
            return [inputs.tokens + y]
        q, k, v = y.split(list(block.sizes), -1)
        q, k = (norm(part.unflatten(-1, (-1, HEAD_SIZE))).flatten(-2) for part in (q, k))
        return [q.contiguous(), k.contiguous(), v.contiguous()]

    return run


def compile_(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def call_kernel(kernel: ModuleType, block: Block, inputs: Inputs, x: Tensor, fuse: Any) -> Any:
    shared = {"weight": inputs.weight, "activation": block.activation, "fuse": fuse}
    if block.use == "training":
        return kernel.causal_conv1d_fn(
            x, **shared, **{block.packing: getattr(inputs, block.packing)}
        )
    shared |= {"conv_state": inputs.pool, "conv_state_indices": inputs.slots}
    if block.use == "decode":
        return kernel.causal_conv1d_update(x, **shared)
    return kernel.causal_conv1d_prefill(
        x, **shared, cu_seqlens=inputs.cu_seqlens, has_initial_state=inputs.resumed
    )


def fused(block: Block) -> Run:
    kernel = load_kernel()
    if block.fusion == "split":
        fuse = kernel.Split(block.sizes, l2norm=(HEAD_SIZE, HEAD_SIZE, None))
    else:
        fuse = kernel.Gated() if block.fusion == "gated" else kernel.Residual()

    def run(inputs: Inputs) -> Sequence[Tensor]:
        result = call_kernel(kernel, block, inputs, inputs.tokens.mT, fuse)
        return [out.mT for out in (result if block.fusion == "split" else [result])]

    return run


def unfused(block: Block) -> Callable[[Inputs, Tensor], Tensor]:
    kernel = load_kernel()
    return lambda inputs, tokens: call_kernel(kernel, block, inputs, tokens.mT, None).mT


def ours_eager(block: Block) -> Run:
    return around(block, unfused(block), eager_l2norm)


def ours_compiled(block: Block) -> Run:
    return compile_(around(block, unfused(block)))


def shifted_products(block: Block, inputs: Inputs, tokens: Tensor) -> Tensor:
    history, ids = block.width - 1, inputs.seq_idx
    padded, total = F.pad(tokens, (0, 0, history, 0)), tokens.new_zeros((), dtype=torch.float32)
    for tap in range(block.width):
        shifted = padded[:, tap : tap + block.length]
        if ids is not None:
            counts = F.pad(ids, (history, 0))[:, tap : tap + block.length] == ids
            shifted = torch.where(counts[..., None], shifted, 0)
        total = total + inputs.weight[:, tap].float() * shifted
    return (F.silu(total) if block.activation else total).to(tokens.dtype)


def compiled(block: Block) -> Run | None:
    if block.use != "training":
        return None
    return compile_(around(block, partial(shifted_products, block)))


def fla(block: Block) -> Run | None:
    if block.use != "training":
        return None
    os.environ.setdefault("FLA_GLUON", "1")  # its fastest kernels
    function, packing = import_module("fla.modules.causal_conv1d").causal_conv1d, {}

    def conv(inputs: Inputs, tokens: Tensor, residual: Tensor | None = None) -> Tensor:
        # Made in the first call, as making it reads the offsets on the host.
        if inputs.cu_seqlens is not None and not packing:
            chunks = import_module("fla.ops.utils").prepare_chunk_indices(inputs.cu_seqlens, 64)
            packing.update(cu_seqlens=inputs.cu_seqlens, chunk_indices=chunks)
        options = {"residual": residual, "activation": block.activation, **packing}
        return function(tokens, inputs.weight, **options)[0]

    if block.fusion == "residual":
        return lambda inputs: [conv(inputs, inputs.tokens, inputs.tokens)]
    return around(block, conv, eager_l2norm)


def sglang_module(name: str) -> ModuleType:
    os.environ.setdefault("SGLANG_HOST_IP", "127.0.0.1")  # or it probes the network for one
    return import_module(f"sglang.kernels.ops.{name}")


@cache
def sglang_launch_table(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """The sequence and the chunk of each block of its prefill."""
    size = sglang_module("mamba.causal_conv1d_triton").CAUSAL_CONV1D_FWD_BLOCK_M
    chunks = [
        (sequence, chunk)
        for sequence, length in enumerate(lengths)
        for chunk in range(-(-length // size))
    ]
    return torch.tensor(chunks, dtype=torch.int32, device=device)


def sglang_gated(block: Block, inputs: Inputs) -> Sequence[Tensor]:
    module = sglang_module("mamba.lfm_short_conv")
    shared = *inputs.tokens.flatten(0, 1).chunk(3, -1), inputs.weight, inputs.pool
    if block.use == "decode":
        return [module.fused_lfm_short_conv_decode(*shared, inputs.slots)[:, None]]
    indices = inputs.cu_seqlens, inputs.slots, inputs.resumed
    return [module.fused_lfm_short_conv_prefill(*shared, *indices, max(block.lengths))[None]]


def sglang_split(block: Block, inputs: Inputs) -> Sequence[Tensor]:
    """Its Triton convolution, then one kernel that splits and normalises."""
    module = sglang_module("mamba.causal_conv1d_triton")
    x, weight, pool = inputs.tokens.flatten(0, 1), inputs.weight, inputs.pool
    if block.use == "decode":
        options = {"activation": block.activation, "conv_state_indices": inputs.slots}
        y = module.causal_conv1d_update(x, pool, weight, **options)
    else:
        indices = inputs.cu_seqlens, list(block.lengths), inputs.slots, inputs.resumed
        table = sglang_launch_table(block.lengths, x.device)
        y = module.causal_conv1d_fn(
            x.T, weight, None, pool, *indices, block.activation, block_table=table
        ).T
    parts = sglang_module("attention.triton_gdn_fused_proj").fused_qkv_split_gdn_prefill(
        y, *(size // HEAD_SIZE for size in block.sizes), *[HEAD_SIZE] * 3, normalize_qk=True
    )
    return [part.view(block.batch, block.length, -1) for part in parts]


def sglang(block: Block) -> Run | None:
    if block.use == "training" or block.pool_channel_last:
        return None
    return partial(sglang_gated if block.fusion == "gated" else sglang_split, block)


def installed_peers() -> dict[str, Contender]:
    peers: dict[str, Contender] = {
        "unfused": ours_eager,
        "unfused-compiled": ours_compiled,
        "torch.compile": compiled,
    }
    optional = {"fla": fla, "SGLang": sglang}
    return peers | {name: peer for name, peer in optional.items() if find_spec(name.lower())}
