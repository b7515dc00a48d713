"""Calls that real programs make, at their real sizes, with what each launches on an H100.

A call that several programs make is listed once.
"""

from functools import partial

import torch

from support.fusions import REAL_MODELS, UNFUSED


def launch(kernel):
    """A step of a route is a kernel's name, and those of its keys that matter."""
    return lambda **keys: (kernel, keys)


fast_forward = launch("channel_last_fast_forward")
fast_backward = launch("channel_last_fast_backward")
forward, backward = launch("channel_last_forward"), launch("channel_last_backward")
first_forward, first_backward = launch("channel_first_forward"), launch("channel_first_backward")
wide_forward = launch("channel_first_wide_forward")
wide_backward = launch("channel_first_wide_backward")
last_wide_forward = launch("channel_last_wide_forward")
last_wide_backward = launch("channel_last_wide_backward")
tensor_forward, tensor_backward = launch("tensor_core_forward"), launch("tensor_core_backward")
decode, fast_draft = launch("fast_decode"), launch("fast_draft")
SUM, COPY = ("filter_gradient", {}), ("copy_dout", {})
MASKS, SAVE = ("tap_masks", {}), ("save_states", {})
CHECK, REPAIR = ("check_offsets", {}), ("repair_offsets", {})
SEQ_IDX, CU_SEQLENS = 1, 2  # the key `varlen`
FAST, UNMASKED = range(2)  # `path`
FIRST, LAST = range(2)  # `pool`
BY_COLUMN, AS_MATRIX, BY_ELEMENT = range(3)  # a draft's `pool`
FILTER, POOL = 1, 2  # `float32`
FUSION_KEYS = {"Gated": 1, "Residual": 2, "Split": 3}  # `fusion`
FAST_PREFILL = fast_forward(channels=4, varlen=CU_SEQLENS, stateless=0)
BFLOAT, HALF, FLOAT = torch.bfloat16, torch.float16, torch.float32


def empty(*shape, dtype=BFLOAT):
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


def contiguous_pool(columns):
    return lambda slots, channels, **dtype: empty(slots, channels, columns, **dtype)


def transposed_pool(columns):
    return partial(projection, length=columns)


def vllm_pool(columns, drafts=0):
    """Each slot starts a page, and has room after the history for draft tokens."""

    def make(slots, channels, **dtype):
        pages = empty(slots, (columns + drafts + 29) * channels, **dtype)
        return pages.view(slots, -1, channels)[:, :columns].mT

    return make


def in_order(count):
    return {"conv_state_indices": torch.arange(count, dtype=torch.int32)}


def block_table(count):
    """A column of vLLM's. Block 0 is the null block, which pads a graph's batch."""
    table = torch.arange(count, dtype=torch.int32)[:, None].repeat(1, 4)
    return {"conv_state_indices": table[:, 0], "pad_slot_id": 0}


def filter_for(kernel, x, width=4, weight_dtype=None, fusion=UNFUSED, **options):
    """The arguments that every kind of call takes, and any other `options`."""
    weight = empty(x.shape[1] // fusion.streams, width, dtype=weight_dtype or x.dtype)
    return {"weight": weight, "activation": fusion.activation, "fuse": fusion.of(kernel), **options}


def served_tokens(batch, channels, length, fusion=UNFUSED, **_):
    return projection(batch, fusion.streams * channels, length, of=channels + 4096)


class Deferred(partial):
    """A call that makes its large tensors only when it is given a kernel."""

    def __call__(self, kernel):
        self.func(kernel, *self.args, **self.keywords)

    def launches(self, *steps):
        return self, *steps


def deferred(function):
    """Leaves out the first argument, `kernel`, and returns a `Deferred`."""
    return partial(Deferred, function)


@deferred
def conv(kernel, batch, channels, length, layout=projection, dout=None, **options):
    """A forward, and with `dout`, the layout of an output's gradient, its backward."""
    of_x = {name: options.pop(name) for name in ("of", "dtype") if name in options}
    x = layout(batch, channels, length, **of_x).requires_grad_(dout is not None)
    result = kernel.causal_conv1d_fn(x, **filter_for(kernel, x, **options))
    if dout is not None:
        outs = result if isinstance(result, tuple) else [result]
        douts = [torch.empty_like(out) if dout is SAME else dout(*out.shape) for out in outs]
        torch.autograd.grad(outs, x, douts)


SAME = object()  # as a `dout`: the output's own layout
train = partial(conv, dout=SAME)


@deferred
def conv1d(kernel, batch, channels, length, width, trains=True, dtype=BFLOAT, **options):
    """What `use_in` makes of an unpadded nn.Conv1d: its first columns are the initial states."""
    padded = empty(batch, channels, width - 1 + length, dtype=dtype).requires_grad_(trains)
    states, x = padded.split((width - 1, length), 2)
    options |= {"initial_states": states, "activation": None}
    out = kernel.causal_conv1d_fn(x, **filter_for(kernel, x, width, **options))
    if trains:
        torch.autograd.grad(out, padded, torch.empty_like(out))


@deferred
def update(kernel, batch, channels, pool, slots=None, tokens=1, pool_dtype=BFLOAT, **options):
    x = served_tokens(batch, channels, tokens, **options)
    state = pool(batch, channels, dtype=pool_dtype)
    if slots is block_table:  # vLLM's own decode has two axes, and runs in place.
        x = options["out"] = x[..., 0]
    options |= slots(batch) if slots else {}
    kernel.causal_conv1d_update(x, state, **filter_for(kernel, x, **options))


def decodes(batch, channels, pool, slots=None, width=4, **options):
    """An update and its fast kernel, whose keys follow from the call."""
    state, float32 = pool(1, 8), FILTER * ("weight_dtype" in options)
    keys = {"columns": state.shape[2], "pool": LAST if state.stride(1) == 1 else FIRST}
    keys |= {"float32": float32 + POOL * ("pool_dtype" in options), "width": width}
    call = update(batch, channels, pool, slots, width=width, **options)
    return call.launches(decode(**keys, one_token=int("tokens" not in options), one_channel=0))


@deferred
def prefill(kernel, sequences, tokens, channels, pool, slots=in_order, **options):
    x = served_tokens(1, channels, tokens, **options)
    kernel.causal_conv1d_prefill(
        x,
        pool(sequences, channels),
        cu_seqlens=offsets(sequences, tokens),
        has_initial_state=torch.ones(sequences, dtype=torch.bool),
        **slots(sequences),
        **filter_for(kernel, x, **options),
    )


@deferred
def vllm_drafts(kernel, batch, channels, width=4, pool=vllm_pool, **options):
    """Ragged chains of up to 4 tokens with accepted counts, in place unless they are fused."""
    x = served_tokens(1, channels, 4 * batch, **options)
    kernel._draft.engine_draft(
        x,
        pool(width + 2)(batch, channels),
        cu_seqlens=offsets(batch, 4 * batch),
        num_accepted=torch.ones(batch, dtype=torch.int32),
        out=None if "fusion" in options else x,
        **block_table(batch),
        **filter_for(kernel, x, width, **options),
    )


@deferred
def sglang_tree(kernel, batch, channels, pool=contiguous_pool, **options):
    """Of 4 tokens, with windows that are laid out as the pool is."""
    x, state = projection(batch, channels, 4), pool(3)(batch, channels)
    options["windows"] = pool(3)(4 * batch, channels).unflatten(0, (batch, 4))
    options["window_indices"] = torch.arange(batch, dtype=torch.int32)
    for name in ("first_child", "next_sibling", "parents_out"):
        options[name] = torch.full((batch, 4), -1)
    kernel._draft.engine_draft(x, state, **in_order(batch), **filter_for(kernel, x, **options))


TRANSFORMERS = {
    "Qwen3-Next trains": train(2, 8192, 4096).launches(
        fast_forward(channels=2, tokens=16, stateless=1),
        fast_backward(width=4, channels=4, transposed_dout=0),
        SUM,
    ),
    "Qwen3-Next trains with use_cache": train(4, 8192, 1237, dout=empty).launches(
        fast_forward(stateless=1), fast_backward(channels=2, transposed_dout=1), SUM
    ),
    "Qwen3.5 trains under autocast": train(4, 6144, 2048, weight_dtype=FLOAT).launches(
        fast_forward(tokens=16, stateless=1), fast_backward(channels=4), SUM
    ),
    "Mamba trains in float32": train(4, 1536, 1024, of=3072, dtype=FLOAT).launches(
        fast_forward(channels=2, tokens=8, stateless=1), fast_backward(channels=2), SUM
    ),
    "LFM2 trains": train(8, 2048, 4096, width=3).launches(
        fast_forward(taps=4, tokens=16), fast_backward(width=3, channels=4), SUM
    ),
    "LFM3 trains": train(8, 2048, 4096, width=7, activation=None).launches(
        fast_forward(taps=7, channels=4), fast_backward(width=7, channels=4), SUM
    ),
    "LFM3 trains with use_cache": train(8, 2048, 1001, width=7, dout=empty).launches(
        fast_forward(taps=8), fast_backward(width=7, transposed_dout=1), SUM
    ),
    "LFM3 trains on packed samples": train(1, 2048, 8192, width=7, seq_idx=ids(8192)).launches(
        MASKS, forward(taps=8, channels=2), MASKS, backward(taps=8, channels=2), SUM
    ),
    "a dilated layer trains": train(4, 2048, 4096, dilation=3).launches(
        forward(taps=4, channels=4), backward(taps=4, channels=4), SUM
    ),
    "a short prompt, in float16": conv(1, 6144, 23, dtype=HALF).launches(fast_forward(tokens=4)),
    "assisted generation, joined to the cache": conv(1, 8192, 4 + 5, empty).launches(
        first_forward(taps=4, path=FAST)
    ),
    "LFM2's second turn": conv(1, 2048, 3 + 133, empty, width=3).launches(
        first_forward(taps=4, path=UNMASKED)
    ),
    "LFM3's second turn": conv(1, 2048, 7 + 133, empty, width=7).launches(
        first_forward(taps=8, path=UNMASKED)
    ),
    "Qwen3-Next decodes": decodes(1, 8192, contiguous_pool(4)),
    "it decodes under autocast": decodes(8, 8192, contiguous_pool(4), weight_dtype=FLOAT),
    "LFM2 decodes": decodes(4, 2048, contiguous_pool(3), width=3),
    "LFM3 decodes": decodes(4, 2048, contiguous_pool(7), width=7),
}
STREAMED = {"width": 15, "initial_states": projection(64, 1024, 14), "return_final_states": True}
SPEECH = {
    "w2v-BERT trains": conv1d(32, 1024, 750, 31).launches(
        wide_forward(taps=32), tensor_backward(reach=2), SUM
    ),
    "w2v-BERT trains in float32": conv1d(8, 1024, 749, 31, dtype=FLOAT).launches(
        wide_forward(taps=32), wide_backward(taps=32)
    ),
    "Nemotron ASR trains under autocast": conv1d(64, 1024, 500, 9, weight_dtype=FLOAT).launches(
        wide_forward(taps=10), wide_backward(taps=10), SUM
    ),
    "Nemotron ASR streams": conv1d(1, 1024, 14, 9, trains=False).launches(wide_forward(taps=10)),
    "VibeVoice trains": conv1d(4, 128, 24000, 7).launches(
        wide_forward(taps=10), tensor_backward(reach=2), SUM
    ),
    "Nemotron ASR trains channel-last": train(64, 1024, 500, width=9, activation=None).launches(
        last_wide_forward(taps=9), last_wide_backward(taps=16, channels=2), SUM
    ),
    "w2v-BERT trains channel-last": train(32, 1024, 750, width=31, activation=None).launches(
        last_wide_forward(taps=32, channels=2), last_wide_backward(taps=32), SUM
    ),
    "it streams channel-last": update(8, 1024, transposed_pool(30), tokens=16, width=31).launches(
        last_wide_forward(taps=32, channels=2)
    ),
    "keeps a chunk's state": conv(64, 1024, 16, empty, **STREAMED).launches(wide_forward(taps=16)),
}
HYENA = {
    "trains": train(1, 4096, 8192, empty, width=128, activation=None).launches(
        tensor_forward(reach=8), tensor_backward(reach=8)
    ),
}
MAMBA_SSM = {
    "Mamba trains at an odd length": train(8, 5120, 2047, mamba_xz).launches(
        first_forward(path=FAST), first_backward(path=FAST, aligned=0)
    ),
    "Mamba's output feeds a linear layer": train(8, 5120, 2048, mamba_xz, dout=projection).launches(
        first_forward(path=FAST), COPY, first_backward(path=FAST, aligned=1)
    ),
    "Mamba2 trains with a pitch that 4 doesn't divide": train(8, 5376, 2048, of=10578).launches(
        fast_forward(channels=2, stateless=1), fast_backward(channels=2), SUM
    ),
    "Mamba2 trains with seq_idx": train(1, 5376, 16384, of=10576, seq_idx=ids(16384)).launches(
        fast_forward(channels=4, varlen=SEQ_IDX, stateless=1), fast_backward(varlen=SEQ_IDX), SUM
    ),
    "Mamba2 decodes": decodes(16, 5376, transposed_pool(4)),
}
LAST_RANKS_STATE = projection(1, 4096, 3).requires_grad_()
FLA = {
    "trains with cu_seqlens": train(1, 4096, 8192, cu_seqlens=offsets(16, 8192)).launches(
        fast_forward(channels=4, varlen=CU_SEQLENS, stateless=1),
        fast_backward(varlen=CU_SEQLENS),
        SUM,
    ),
    "a prompt, keeping its state": conv(1, 4096, 2048, return_final_states=True).launches(
        fast_forward(tokens=16, stateless=0)
    ),
    "context parallelism": train(1, 4096, 8192, initial_states=LAST_RANKS_STATE).launches(
        fast_forward(stateless=0), backward(taps=4, channels=4), SUM
    ),
}
MEGATRON = {
    "a shard trains on packed samples": train(1, 1024, 8192, seq_idx=ids(8192)).launches(
        fast_forward(channels=2, varlen=SEQ_IDX), fast_backward(channels=4, varlen=SEQ_IDX), SUM
    ),
}
VLLM = {
    "prefills beside hundreds of decodes": prefill(512, 8192, 8192, vllm_pool(3)).launches(
        REPAIR, forward(taps=4, channels=4)
    ),
    "LFM3 prefills": prefill(4, 8192, 2048, vllm_pool(6), width=7).launches(
        fast_forward(taps=8, varlen=CU_SEQLENS)
    ),
    "LFM2 decodes": decodes(64, 2048, vllm_pool(2), in_order, width=3),
    "LFM3 decodes": decodes(64, 2048, vllm_pool(6), in_order, width=7),
    "Kimi decodes": decodes(64, 12288, vllm_pool(3), in_order, weight_dtype=FLOAT),
    "a float32 cache": decodes(64, 8192, vllm_pool(3), in_order, pool_dtype=FLOAT),
    "prefills a mixed batch into its own output": prefill(
        101, 4096, 8192, vllm_pool(3, drafts=3), block_table, out=projection(1, 8192, 4096)
    ).launches(FAST_PREFILL),
    "decodes few": update(8, 8192, vllm_pool(3), in_order).launches(decode(one_channel=1)),
    "decodes in place": decodes(256, 8192, vllm_pool(3, drafts=3), block_table),
    "verifies drafts": vllm_drafts(64, 8192).launches(fast_draft(width=4, pool=BY_COLUMN, trees=0)),
    "its adapter drafts on a contiguous pool": vllm_drafts(64, 8192, pool=contiguous_pool).launches(
        fast_draft(pool=BY_ELEMENT)
    ),
    "LFM2 verifies drafts": vllm_drafts(64, 2048, width=3).launches(fast_draft(width=3, trees=0)),
    "LFM3 verifies drafts": vllm_drafts(64, 2048, width=7).launches(fast_draft(width=7, trees=0)),
    "Kimi verifies drafts": vllm_drafts(64, 12288, weight_dtype=FLOAT).launches(
        fast_draft(width=4, float32_filter=1, trees=0)
    ),
}
SGLANG = {
    "verifies a tree": sglang_tree(64, 8192).launches(fast_draft(width=4, pool=AS_MATRIX, trees=1)),
    "Kimi verifies a tree": sglang_tree(64, 12288, transposed_pool, weight_dtype=FLOAT).launches(
        fast_draft(width=4, pool=BY_COLUMN, float32_filter=1)
    ),
    "prefills": prefill(4, 8192, 8192, contiguous_pool(3)).launches(FAST_PREFILL),
    "decodes": decodes(256, 8192, contiguous_pool(3), in_order),
    "verifies 4 draft tokens": decodes(64, 8192, contiguous_pool(3), in_order, tokens=4),
    "LFM2 decodes": decodes(64, 2048, contiguous_pool(2), in_order, width=3),
}


def fused_calls(fusion, channels, width):
    """A model's training, and its prefill and decode in each library's pool."""
    key, options = FUSION_KEYS[type(fusion).__name__], {"width": width, "fusion": fusion}
    is_wide = width > 4  # The fast kernels take no such filter with packed sequences.

    call = train(2, fusion.streams * channels, 4096, **options)
    yield "trains", call.launches(fast_forward(fusion=key), fast_backward(fusion=key), SUM)
    for name, varlen, boundaries in (
        ("seq_idx", SEQ_IDX, ids(8192)),
        ("cu_seqlens", CU_SEQLENS, offsets(16, 8192)),
    ):
        steps = fast_forward(varlen=varlen, fusion=key), fast_backward(varlen=varlen, fusion=key)
        if is_wide:
            masks, checks = ([MASKS], []) if varlen == SEQ_IDX else ([], [CHECK])
            steps = *masks, forward(fusion=key), *checks, *masks, backward(fusion=key)
        call = train(1, fusion.streams * channels, 8192, **options, **{name: boundaries})
        yield f"trains with {name}", call.launches(*steps, SUM)

    for library, pool, slots, saves_apart in (
        ("transformers", contiguous_pool(width), None, True),
        ("vLLM", vllm_pool(width - 1), in_order, False),
        ("SGLang", contiguous_pool(width - 1), in_order, False),
    ):
        main = (forward if is_wide else fast_forward)(fusion=key)
        steps = *[REPAIR] * (is_wide or saves_apart), main, *[SAVE] * saves_apart
        yield f"prefills in {library}", prefill(4, 8192, channels, pool, **options).launches(*steps)
        step = (forward if is_wide and library == "SGLang" else decode)(fusion=key)
        yield f"decodes in {library}", update(64, channels, pool, slots, **options).launches(step)
    if type(fusion).__name__ != "Residual":
        yield "drafts", vllm_drafts(64, channels, **options).launches(fast_draft(fusion=key))


LIBRARIES = {"transformers": TRANSFORMERS, "mamba_ssm": MAMBA_SSM, "fla": FLA, "Megatron": MEGATRON}
LIBRARIES |= {"vLLM": VLLM, "SGLang": SGLANG, "speech": SPEECH, "Hyena": HYENA}
LIBRARIES |= {f"fused {model}": dict(fused_calls(*shape)) for model, shape in REAL_MODELS.items()}
REAL_CALLS = {
    f"{library}: {what}": pinned
    for library, calls in LIBRARIES.items()
    for what, pinned in calls.items()
}
