"""Calls that real programs make, at their real sizes, with what each launches on an H100."""

from functools import partial
from typing import NamedTuple

import torch

from support.fusions import REAL_MODELS


class Step(NamedTuple):
    kernel: str
    keys: dict  # those that matter


def launch(kernel):
    return lambda **keys: Step(kernel, keys)


fast_forward = launch("channel_last_fast_forward")
fast_backward = launch("channel_last_fast_backward")
forward, backward = launch("channel_last_forward"), launch("channel_last_backward")
first_forward, first_backward = launch("channel_first_forward"), launch("channel_first_backward")
decode, fast_draft = launch("fast_decode"), launch("fast_draft")
SUM, COPY = Step("filter_gradient", {}), Step("copy_dout", {})
MASKS, SAVE = Step("tap_masks", {}), Step("save_states", {})
CHECK, REPAIR = Step("check_offsets", {}), Step("repair_offsets", {})
SEQ_IDX, CU_SEQLENS = 1, 2  # the key `varlen`
FAST, UNMASKED = range(2)  # `path`
FIRST, LAST = range(2)  # `pool`
BY_COLUMN, AS_MATRIX, BY_ELEMENT = range(3)  # a draft's `pool`
NO_WINDOWS, ANY_WINDOWS, SLIDING = range(3)  # `windows`
FILTER, POOL = 1, 2  # `float32`
FUSION_KEYS = {"Gated": 1, "Residual": 2, "Split": 3}  # `fusion`
HALF, FLOAT = torch.float16, torch.float32


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def projection(batch, channels, length, of=0, **dtype):
    """Channel-last, as the first channels of a linear layer's output."""
    return empty(batch, length, of or channels, **dtype)[..., :channels].mT


def mamba_xz(batch, channels, length):
    """Mamba in mamba_ssm projects to (channel, batch, time), and takes the first half."""
    return empty(2 * channels, batch, length).transpose(0, 1)[:, :channels]


def offsets(count, tokens):
    return torch.linspace(0, tokens, count + 1).int()


def ids(tokens):
    return torch.arange(tokens, dtype=torch.int32)[None] // 700


def activation_and_fuse(kernel, fusion):
    if fusion is None:
        return {"activation": "silu"}
    return {"activation": fusion.activation, "fuse": fusion.of(kernel)}


def streams(fusion):
    return fusion.streams if fusion else 1


def conv(make_x, width=4, weight_dtype=None, dout=None, fusion=None, **make_options):
    """A forward, and with `dout`, which makes one from an output, its backward."""

    def call(kernel):
        x = make_x().requires_grad_(dout is not None)
        weight = empty(x.shape[1] // streams(fusion), width, dtype=weight_dtype or x.dtype)
        options = {name: make() for name, make in make_options.items()}
        result = kernel.causal_conv1d_fn(
            x, weight, **activation_and_fuse(kernel, fusion), **options
        )
        if dout is not None:
            outs = result if isinstance(result, tuple) else [result]
            torch.autograd.grad(outs, x, [dout(out) for out in outs])

    return call


def same(out):
    return torch.empty_like(out)


def channel_first(out):
    return empty(*out.shape, dtype=out.dtype)


def channel_last(out):
    return projection(*out.shape, dtype=out.dtype)


def contiguous_pool(columns):
    return lambda slots, channels, **dtype: empty(slots, channels, columns, **dtype)


def transposed_pool(columns):
    return lambda slots, channels, **dtype: projection(slots, channels, columns, **dtype)


def vllm_pool(columns, drafts=0):
    """Each slot starts a page, and has room after the history for draft tokens."""

    def make(slots, channels, **dtype):
        pages = empty(slots, (columns + drafts + 29) * channels, **dtype)
        return pages.view(slots, -1, channels)[:, :columns].mT

    return make


def vllm_slots(count):
    """A column of the block table. Block 0 is the null block, which pads a graph's batch."""
    table = torch.arange(count, dtype=torch.int32)[:, None].repeat(1, 4)
    return {"conv_state_indices": table[:, 0], "pad_slot_id": 0}


def vllm_decode(batch, channels, drafts=0):
    def call(kernel):
        x, pool = projection(batch, channels, 1, of=channels + 4096)[..., 0], vllm_pool(3, drafts)
        tensors = x, pool(batch, channels), empty(channels, 4)
        kernel.causal_conv1d_update(*tensors, activation="silu", **vllm_slots(batch), out=x)

    return call


def vllm_prefill(sequences, tokens, channels):
    def call(kernel):
        kernel.causal_conv1d_prefill(
            projection(1, channels, tokens, of=channels + 4096),
            vllm_pool(3, drafts=3)(sequences, channels),
            empty(channels, 4),
            activation="silu",
            cu_seqlens=offsets(sequences, tokens),
            has_initial_state=torch.ones(sequences, dtype=torch.bool),
            **vllm_slots(sequences),
            out=projection(1, channels, tokens),
        )

    return call


def vllm_drafts(batch, channels, width=4, pool=vllm_pool, weight_dtype=None, fusion=None):
    """Ragged chains of up to 4 tokens with accepted counts, in place unless they are fused."""

    def call(kernel):
        x = projection(1, streams(fusion) * channels, 4 * batch, of=channels + 4096)
        kernel._draft.engine_draft(
            x,
            pool(width + 2)(batch, channels),
            empty(channels, width, dtype=weight_dtype or x.dtype),
            cu_seqlens=offsets(batch, 4 * batch),
            num_accepted=torch.ones(batch, dtype=torch.int32),
            **vllm_slots(batch),
            **activation_and_fuse(kernel, fusion),
            out=None if fusion else x,
        )

    return call


def sliding_windows(batch, steps, channels, history=3, spare=0):
    lines = empty(batch, channels, steps + spare + history - 1)
    return lines.unfold(2, history, 1).transpose(1, 2)


def contiguous_windows(batch, steps, channels):
    return empty(batch, steps, channels, 3)


def transposed_windows(batch, steps, channels):
    return empty(batch, steps, 3, channels).mT


def sglang_drafts(batch, channels, windows, pool=contiguous_pool, is_tree=False, width=4, **dtype):
    def call(kernel):
        rows = torch.arange(batch, dtype=torch.int32)
        weight = empty(channels, width, **dtype)
        tensors = projection(batch, channels, 4), pool(width - 1)(batch, channels), weight, None
        options = {"windows": windows(batch, 4, channels), "window_indices": rows}
        if is_tree:
            names = "first_child", "next_sibling", "parents_out"
            options |= {name: torch.full((batch, 4), -1) for name in names}
        kernel._draft.engine_draft(*tensors, "silu", conv_state_indices=rows, **options)

    return call


def update(
    batch,
    channels,
    pool,
    width=4,
    tokens=1,
    slots=False,
    weight_dtype=None,
    fusion=None,
    **pool_dtype,
):
    def call(kernel):
        x = projection(batch, streams(fusion) * channels, tokens, of=channels + 4096)
        weight = empty(channels, width, dtype=weight_dtype or x.dtype)
        indices = torch.arange(batch, dtype=torch.int32) if slots else None
        state = pool(batch, channels, **pool_dtype)
        options = activation_and_fuse(kernel, fusion)
        kernel.causal_conv1d_update(x, state, weight, conv_state_indices=indices, **options)

    return call


def prefill(sequences, tokens, channels, pool, width=4, fusion=None):
    def call(kernel):
        kernel.causal_conv1d_prefill(
            projection(1, streams(fusion) * channels, tokens, of=channels + 4096),
            pool(sequences, channels),
            empty(channels, width),
            cu_seqlens=offsets(sequences, tokens),
            conv_state_indices=torch.arange(sequences, dtype=torch.int32),
            has_initial_state=torch.ones(sequences, dtype=torch.bool),
            **activation_and_fuse(kernel, fusion),
        )

    return call


def yes():
    return True


REAL_CALLS = {
    "transformers: Qwen3-Next trains": (
        conv(lambda: projection(2, 8192, 4096), dout=same),
        fast_forward(channels=2, tokens=16, stateless=1),
        fast_backward(width=4, channels=4, transposed_dout=0),
        SUM,
    ),
    "transformers: Qwen3-Next trains with use_cache": (
        conv(lambda: projection(2, 8192, 4096), dout=channel_first),
        fast_forward(stateless=1),
        fast_backward(channels=2, transposed_dout=1),
        SUM,
    ),
    "transformers: the same, padded to the longest sample": (
        conv(lambda: projection(4, 8192, 1237), dout=channel_first),
        fast_forward(stateless=1),
        fast_backward(transposed_dout=1),
        SUM,
    ),
    "transformers: Qwen3-Next trains on packed samples": (
        conv(lambda: projection(1, 8192, 8192), dout=same, seq_idx=lambda: ids(8192)),
        fast_forward(channels=4, varlen=SEQ_IDX, stateless=1),
        fast_backward(channels=4, varlen=SEQ_IDX),
        SUM,
    ),
    "transformers: Qwen3.5 trains under autocast": (
        conv(lambda: projection(4, 6144, 2048), weight_dtype=FLOAT, dout=same),
        fast_forward(tokens=16, stateless=0),
        fast_backward(channels=4),
        SUM,
    ),
    "transformers: Mamba trains in float32": (
        conv(lambda: projection(4, 1536, 1024, of=3072, dtype=FLOAT), dout=same),
        fast_forward(channels=2, tokens=8, stateless=1),
        fast_backward(channels=2),
        SUM,
    ),
    "transformers: LFM2 trains": (
        conv(lambda: projection(8, 2048, 4096), width=3, dout=same),
        fast_forward(taps=4, tokens=16),
        fast_backward(width=3, channels=4),
        SUM,
    ),
    "transformers: LFM3 trains": (
        conv(lambda: projection(8, 2048, 4096), width=7, dout=same),
        fast_forward(taps=8, channels=4),
        fast_backward(width=7, transposed_dout=0),
        SUM,
    ),
    "transformers: LFM3 trains with use_cache": (
        conv(lambda: projection(8, 2048, 1001), width=7, dout=channel_first),
        fast_forward(taps=8),
        fast_backward(width=7, transposed_dout=1),
        SUM,
    ),
    "transformers: LFM3 trains on packed samples": (
        conv(lambda: projection(1, 2048, 8192), width=7, dout=same, seq_idx=lambda: ids(8192)),
        MASKS,
        forward(taps=8, channels=2),
        MASKS,
        backward(taps=8, channels=2),
        SUM,
    ),
    "transformers: a dilated layer trains": (
        conv(lambda: projection(4, 2048, 4096), dout=same, dilation=lambda: 3),
        forward(taps=4, channels=4),
        backward(taps=4, channels=4),
        SUM,
    ),
    "transformers: a prompt, with a new cache": (
        conv(lambda: projection(1, 8192, 517)),
        fast_forward(tokens=16, stateless=1),
    ),
    "transformers: a short prompt, in float16": (
        conv(lambda: projection(1, 6144, 23, dtype=HALF)),
        fast_forward(tokens=4),
    ),
    "transformers: a second turn, joined to the cache": (
        conv(lambda: empty(1, 8192, 4 + 133)),
        first_forward(taps=4, path=FAST),
    ),
    "transformers: assisted generation, joined to the cache": (
        conv(lambda: empty(1, 8192, 4 + 5)),
        first_forward(taps=4, path=FAST),
    ),
    "transformers: LFM2's second turn": (
        conv(lambda: empty(1, 2048, 3 + 133), width=3),
        first_forward(taps=4, path=UNMASKED),
    ),
    "transformers: LFM3's second turn": (
        conv(lambda: empty(1, 2048, 7 + 133), width=7),
        first_forward(taps=8, path=UNMASKED),
    ),
    "transformers: Qwen3-Next decodes": (
        update(1, 8192, contiguous_pool(4)),
        decode(width=4, columns=4, pool=FIRST, one_token=1),
    ),
    "transformers: it decodes under autocast": (
        update(8, 8192, contiguous_pool(4), weight_dtype=FLOAT),
        decode(float32=FILTER),
    ),
    "transformers: LFM2 decodes": (
        update(4, 2048, contiguous_pool(3), width=3),
        decode(width=3, columns=3),
    ),
    "transformers: LFM3 decodes": (
        update(4, 2048, contiguous_pool(7), width=7),
        decode(width=7, columns=7),
    ),
    "mamba_ssm: Mamba trains": (
        conv(lambda: mamba_xz(8, 5120, 2048), dout=same),
        first_forward(path=FAST),
        first_backward(path=FAST, aligned=1),
    ),
    "mamba_ssm: Mamba trains at an odd length": (
        conv(lambda: mamba_xz(8, 5120, 2047), dout=same),
        first_forward(path=FAST),
        first_backward(path=FAST, aligned=0),
    ),
    "mamba_ssm: Mamba's output feeds a linear layer": (
        conv(lambda: mamba_xz(8, 5120, 2048), dout=channel_last),
        first_forward(path=FAST),
        COPY,
        first_backward(path=FAST, aligned=1),
    ),
    "mamba_ssm: Mamba2 trains": (
        conv(lambda: projection(8, 5376, 2048, of=10576), dout=same),
        fast_forward(channels=2, stateless=1),
        fast_backward(channels=4),
        SUM,
    ),
    "mamba_ssm: Mamba2 trains with a pitch that 4 doesn't divide": (
        conv(lambda: projection(8, 5376, 2048, of=10578), dout=same),
        fast_forward(channels=2, stateless=1),
        fast_backward(channels=2),
        SUM,
    ),
    "mamba_ssm: Mamba2 trains with seq_idx": (
        conv(lambda: projection(1, 5376, 16384, of=10576), dout=same, seq_idx=lambda: ids(16384)),
        fast_forward(channels=4, varlen=SEQ_IDX),
        fast_backward(varlen=SEQ_IDX),
        SUM,
    ),
    "mamba_ssm: Mamba decodes": (
        update(16, 5120, contiguous_pool(4)),
        decode(columns=4, pool=FIRST),
    ),
    "mamba_ssm: Mamba2 decodes": (
        update(16, 5376, transposed_pool(4)),
        decode(columns=4, pool=LAST),
    ),
    "fla: a ShortConvolution trains with cu_seqlens": (
        conv(lambda: projection(1, 4096, 8192), dout=same, cu_seqlens=lambda: offsets(16, 8192)),
        fast_forward(channels=4, varlen=CU_SEQLENS, stateless=1),
        fast_backward(varlen=CU_SEQLENS),
        SUM,
    ),
    "fla: a prompt, keeping its state": (
        conv(lambda: projection(1, 4096, 2048), return_final_states=yes),
        fast_forward(tokens=16, stateless=0),
    ),
    "fla: context parallelism, from the last rank's state": (
        conv(
            lambda: projection(1, 4096, 8192),
            dout=same,
            initial_states=lambda: projection(1, 4096, 3).requires_grad_(),
        ),
        fast_forward(stateless=0),
        backward(taps=4, channels=4),
        SUM,
    ),
    "fla: decodes": (update(32, 4096, contiguous_pool(4)), decode(columns=4, pool=FIRST)),
    "Megatron: a tensor-parallel shard trains on packed samples": (
        conv(lambda: projection(1, 1024, 8192), dout=same, seq_idx=lambda: ids(8192)),
        fast_forward(channels=2, varlen=SEQ_IDX),
        fast_backward(channels=4, varlen=SEQ_IDX),
        SUM,
    ),
    "Megatron: decodes from a pool": (
        update(64, 5376, contiguous_pool(4), slots=True),
        decode(columns=4, pool=FIRST),
    ),
    "vLLM: prefills": (
        prefill(4, 8192, 8192, vllm_pool(3)),
        fast_forward(channels=4, varlen=CU_SEQLENS, stateless=0),
    ),
    "vLLM: prefills a mixed batch, with room for drafts": (
        prefill(101, 4096, 8192, vllm_pool(3, drafts=3)),
        fast_forward(channels=4, varlen=CU_SEQLENS, stateless=0),
    ),
    "vLLM: prefills beside hundreds of decodes": (
        prefill(512, 8192, 8192, vllm_pool(3)),
        REPAIR,
        forward(taps=4, channels=4),
    ),
    "vLLM: LFM3 prefills": (
        prefill(4, 8192, 2048, vllm_pool(6), width=7),
        fast_forward(taps=8, varlen=CU_SEQLENS),
    ),
    "vLLM: decodes": (
        update(256, 8192, vllm_pool(3), slots=True),
        decode(columns=3, pool=LAST, float32=0, one_token=1),
    ),
    "vLLM: LFM2 decodes": (
        update(64, 2048, vllm_pool(2), width=3, slots=True),
        decode(width=3, columns=2, pool=LAST),
    ),
    "vLLM: LFM3 decodes": (
        update(64, 2048, vllm_pool(6), width=7, slots=True),
        decode(width=7, columns=6, pool=LAST),
    ),
    "vLLM: Kimi decodes, with float32 weights": (
        update(64, 12288, vllm_pool(3), slots=True, weight_dtype=FLOAT),
        decode(pool=LAST, float32=FILTER),
    ),
    "vLLM: decodes with a float32 cache": (
        update(64, 8192, vllm_pool(3), slots=True, dtype=FLOAT),
        decode(pool=LAST, float32=POOL),
    ),
    "vLLM: prefills into its own output, with the null block": (
        vllm_prefill(101, 4096, 8192),
        fast_forward(channels=4, varlen=CU_SEQLENS),
    ),
    "vLLM: decodes in place, with the null block": (
        vllm_decode(256, 8192, drafts=3),
        decode(columns=3, pool=LAST, one_token=1),
    ),
    "vLLM: verifies drafts": (
        vllm_drafts(64, 8192),
        fast_draft(width=4, pool=BY_COLUMN, windows=NO_WINDOWS),
    ),
    "vLLM: verifies drafts in its other layout": (
        vllm_drafts(64, 8192, pool=contiguous_pool),
        fast_draft(pool=BY_ELEMENT),
    ),
    "vLLM: LFM2 verifies drafts": (
        vllm_drafts(64, 2048, width=3),
        fast_draft(width=3, windows=NO_WINDOWS),
    ),
    "vLLM: LFM3 verifies drafts": (
        vllm_drafts(64, 2048, width=7),
        fast_draft(width=7, windows=NO_WINDOWS),
    ),
    "vLLM: Kimi verifies drafts": (
        vllm_drafts(64, 12288, weight_dtype=FLOAT),
        fast_draft(width=4, float32_filter=1, windows=NO_WINDOWS),
    ),
    "SGLang: verifies a chain, with windows": (
        sglang_drafts(64, 8192, sliding_windows),
        fast_draft(width=4, pool=AS_MATRIX, windows=SLIDING),
    ),
    "SGLang: verifies an adaptive chain, with steps to spare": (
        sglang_drafts(64, 8192, partial(sliding_windows, spare=4)),
        fast_draft(width=4, pool=AS_MATRIX, windows=SLIDING),
    ),
    "SGLang: LFM2 verifies a chain": (
        sglang_drafts(64, 2048, partial(sliding_windows, history=2), width=3),
        fast_draft(width=3, pool=AS_MATRIX, windows=SLIDING),
    ),
    "SGLang: verifies a tree": (
        sglang_drafts(64, 8192, contiguous_windows, is_tree=True),
        fast_draft(width=4, pool=AS_MATRIX, windows=ANY_WINDOWS),
    ),
    "SGLang: Kimi verifies a tree": (
        sglang_drafts(64, 12288, transposed_windows, transposed_pool, is_tree=True, dtype=FLOAT),
        fast_draft(width=4, pool=BY_COLUMN, float32_filter=1),
    ),
    "SGLang: prefills": (
        prefill(4, 8192, 8192, contiguous_pool(3)),
        fast_forward(channels=4, varlen=CU_SEQLENS, stateless=0),
    ),
    "SGLang: decodes": (
        update(256, 8192, contiguous_pool(3), slots=True),
        decode(columns=3, pool=FIRST, one_token=1),
    ),
    "SGLang: verifies 4 draft tokens": (
        update(64, 8192, contiguous_pool(3), tokens=4, slots=True),
        decode(columns=3, pool=FIRST, one_token=0),
    ),
    "SGLang: LFM2 decodes": (
        update(64, 2048, contiguous_pool(2), width=3, slots=True),
        decode(width=3, columns=2, pool=FIRST),
    ),
    "SGLang: Kimi decodes": (
        update(64, 12288, transposed_pool(3), slots=True, weight_dtype=FLOAT),
        decode(pool=LAST, float32=FILTER),
    ),
}


def fused_calls(fusion, channels, width):
    """A model's training, and its prefill and decode in each library's pool."""
    key, options = FUSION_KEYS[type(fusion).__name__], {"width": width, "fusion": fusion}
    is_wide = width > 4  # The fast kernels take no such filter with packed sequences.

    def train(batch, **varlen):
        size = batch, fusion.streams * channels, 8192 // batch
        return conv(lambda: projection(*size), dout=same, **options, **varlen)

    yield "trains", (train(2), fast_forward(fusion=key), fast_backward(fusion=key), SUM)
    for name, varlen, make in (
        ("seq_idx", SEQ_IDX, lambda: ids(8192)),
        ("cu_seqlens", CU_SEQLENS, lambda: offsets(16, 8192)),
    ):
        steps = fast_forward(varlen=varlen, fusion=key), fast_backward(varlen=varlen, fusion=key)
        if is_wide:
            masks, checks = ([MASKS], []) if varlen == SEQ_IDX else ([], [CHECK])
            steps = *masks, forward(fusion=key), *checks, *masks, backward(fusion=key)
        yield f"trains with {name}", (train(1, **{name: make}), *steps, SUM)

    for library, pool, saves_apart in (
        ("transformers", contiguous_pool(width), True),
        ("vLLM", vllm_pool(width - 1), False),
        ("SGLang", contiguous_pool(width - 1), False),
    ):
        main = (forward if is_wide else fast_forward)(fusion=key)
        steps = *[REPAIR] * (is_wide or saves_apart), main, *[SAVE] * saves_apart
        yield f"prefills in {library}", (prefill(4, 8192, channels, pool, **options), *steps)
        step = forward if is_wide and library == "SGLang" else decode
        call = update(64, channels, pool, slots=library != "transformers", **options)
        yield f"decodes in {library}", (call, step(fusion=key))
    if type(fusion).__name__ != "Residual":
        yield "verifies drafts", (vllm_drafts(64, channels, **options), fast_draft(fusion=key))


FUSED_CALLS = {
    f"fused: {model} {what}": pinned
    for model, shape in REAL_MODELS.items()
    for what, pinned in fused_calls(*shape)
}
REAL_CALLS |= FUSED_CALLS
