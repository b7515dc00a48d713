"""Calls as vLLM and SGLang make them, for test_engine_adapters.py and for engines/."""

import collections
import itertools
from typing import NamedTuple

import torch

from support import engine_oracle
from support.memory import Memory
from support.oracle import assert_same

CHANNELS, SLOTS = 48, 8
PREFILL, UPDATE = "causal_conv1d_fn", "causal_conv1d_update"
POOLS = {
    "paged": lambda shape: ((shape[1] * shape[2] + 64, 1, shape[1]), 0),
    "channel_first": "cf",
    "channel_slice": "cl_slice",
}
# Each row's first children and next siblings. No link reaches the last row's last token.
TREES = (
    [[1, 3, -1, 4, -1], [1, -1, -1, -1, -1], [1, 2, 3, 4, -1], [1, -1, 3, -1, -1]],
    [[-1, 2, -1, -1, -1], [-1, 2, 3, 4, -1], [-1, -1, -1, -1, -1], [-1, 2, -1, -1, -1]],
)


class Call(NamedTuple):
    adapter: str  # a module in `engines`
    function: str
    meaning: object  # its function in `engine_oracle`
    make: object
    options: dict

    def arguments(self, device, dtype):
        """The same values each time, in new memory."""
        maker = _Maker(device, dtype, **self.options)
        return maker.filter | self.make(maker, **maker.own_options)

    def expected(self, dtype):
        """The oracle's result, and the arguments after it."""
        arguments = self.arguments("cpu", dtype)
        return self.meaning(**arguments), arguments

    def ours(self, kernel):
        return getattr(getattr(kernel.engines, self.adapter), self.function)

    def __str__(self):
        options = (f"{name}={value}" for name, value in self.options.items())
        return "-".join([self.make.__name__, *options]).replace(" ", "")


def _calls(adapter, function, meaning):
    """Turns a maker of arguments into a function that takes its options, and returns a `Call`."""
    return lambda make: lambda **options: Call(adapter, function, meaning, make, options)


class _Maker(Memory):
    def __init__(self, device, dtype, width=4, has_bias=True, activation="silu", **options):
        super().__init__(device)
        self.dtype, self.pool_dtype = dtype, options.pop("pool_dtype", dtype)
        self.index_dtype, self.history = options.pop("index_dtype", torch.int32), width - 1
        weight_dtype, self.own_options = options.pop("weight_dtype", dtype), options
        self.filter = {
            "weight": self.place(self.values(CHANNELS, width) / 2, weight_dtype),
            "bias": self.randn((CHANNELS,), weight_dtype) if has_bias else None,
            "activation": activation,
        }

    def tokens(self, count):
        """A column slice of a projection."""
        return self.randn((count, CHANNELS), self.dtype, "cf_slice")

    def rows(self, batch, length):
        return self.tokens(batch * length).view(batch, length, CHANNELS).mT

    def pool(self, layout, spare=0):
        return self.randn((SLOTS, CHANNELS, self.history + spare), self.pool_dtype, POOLS[layout])

    def indices(self, values):
        return self.place(values, self.index_dtype)

    def block_table(self, slots):
        return self.indices([[slot, SLOTS - 1, SLOTS - 1] for slot in slots])

    def offsets(self, lengths):
        return self.place([0, *itertools.accumulate(lengths)], torch.int32)


LENGTHS, FLAGS = [19, 1, 0, 2, 3, 2], [True, True, False, False, True, True]


@_calls("vllm", PREFILL, engine_oracle.vllm_prefill)
def vllm_prefill(maker, pool="paged", spare=0, null=0, surplus=0):
    slots = [3, 1, 2, 5, 0, 4] + [6] * surplus
    return {
        "x": maker.tokens(sum(LENGTHS) + 2).T,
        "conv_states": maker.pool(pool, spare),
        "query_start_loc": maker.offsets(LENGTHS),
        "cache_indices": maker.block_table(slots)[:, 0],
        "has_initial_state": maker.place(FLAGS + [True] * surplus, torch.bool),
        "null_block_id": null,
    }


@_calls("vllm", UPDATE, engine_oracle.vllm_update)
def vllm_decode(maker, pool="paged", spare=0, length=0, table=False, accepted=False, out=False):
    slots = [3, 0, 1, 0, 5]
    x = maker.rows(5, length) if length else maker.tokens(5)
    return {
        "x": x,
        "conv_state": maker.pool(pool, spare),
        "conv_state_indices": maker.block_table(slots) if table else maker.indices(slots),
        "num_accepted_tokens": maker.indices([1, 1, 3, 1, 2]) if accepted else None,
        "out": maker.randn(x.shape, x.dtype) if out else None,
    }


@_calls("vllm", UPDATE, engine_oracle.vllm_update)
def vllm_drafts(maker, pool="paged", accepted=True, out=False, surplus=0):
    # Without counts, vLLM gives a row that is shorter than `max_query_len` a wrong state.
    lengths = ([3, 1, 0, 2, 3] if accepted else [3] * 5) + [0] * surplus
    x = maker.tokens(sum(lengths) + 2)
    return {
        "x": x,
        "conv_state": maker.pool(pool, spare=2),
        "conv_state_indices": maker.block_table([3, 1, 2, 5, 0]),
        "num_accepted_tokens": maker.indices([2, 3, 1, 1, 1] + [1] * surplus) if accepted else None,
        "query_start_loc": maker.offsets(lengths),
        "max_query_len": 3,
        "out": maker.randn(x.shape, x.dtype) if out else None,
    }


@_calls("sglang", PREFILL, engine_oracle.sglang_prefill)
def sglang_prefill(maker, pool="channel_first", pad=-1, slots=True, flags=True, split=0):
    return {
        "x": maker.tokens(sum(LENGTHS) + 2).T,
        "conv_states": maker.pool(pool),
        "query_start_loc": maker.offsets(LENGTHS),
        "seq_lens_cpu": LENGTHS,
        "cache_indices": maker.indices([3, 0, 2, 5, pad, 4]) if slots else None,
        "has_initial_state": maker.place(FLAGS, torch.bool) if flags else None,
        "pad_slot_id": pad,
        "output_split_size": split,
    }


@_calls("sglang", UPDATE, engine_oracle.sglang_update)
def sglang_decode(maker, pool="channel_first", pad=-1, slots=True, length=0, accepted=False):
    return {
        "x": maker.rows(4, length) if length else maker.tokens(4),
        "conv_state": maker.pool(pool, spare=2 * accepted),
        "cache_seqlens": maker.indices([1, 2, 3, 4]),
        "conv_state_indices": maker.indices([3, pad, 0, 5]) if slots else None,
        "num_accept_tokens": maker.indices([2, 1, 3, 1]) if accepted else None,
        "pad_slot_id": pad,
    }


@_calls("sglang", UPDATE, engine_oracle.sglang_update)
def sglang_verify(maker, pool="channel_first", windows="cf", tree=False, surplus=0):
    arguments = sglang_decode().make(maker, pool, length=5)
    if windows:
        shape = 6, 5 + surplus, CHANNELS, maker.history
        arguments["intermediate_conv_window"] = maker.windows(shape, maker.pool_dtype, windows)
        arguments["intermediate_state_indices"] = maker.indices([4, 1, 0, 2] + [5] * surplus)
    if tree:
        children, siblings = (maker.indices(links + links[:surplus]) for links in TREES)
        arguments["retrieve_next_token"], arguments["retrieve_next_sibling"] = children, siblings
        arguments["retrieve_parent_token"] = maker.indices([[9] * 5] * (4 + surplus))
    return arguments


@_calls("_sglang_dispatch", UPDATE, engine_oracle.dispatch_update)
def dispatch_decode(maker, length=0, spare=0, ring=False):
    return {
        "x": maker.rows(4, length) if length else maker.tokens(4),
        "conv_state": maker.pool("channel_first", spare),
        "cache_seqlens": maker.indices([1, 2, 7, 4]) if ring else None,
        "conv_state_indices": maker.indices([3, -1, 0, 5]),
    }


_LFM = {"width": 3, "activation": None, "has_bias": False}
_POOL_TYPES = [{}, {"pool_dtype": torch.float32}, {"pool_dtype": torch.float16}]
VLLM = [
    *(call(**pool) for call in (vllm_prefill, vllm_decode, vllm_drafts) for pool in _POOL_TYPES),
    vllm_prefill(**_LFM, spare=2),
    vllm_prefill(pool="channel_first", spare=2, width=7, activation=True),
    vllm_prefill(pool="channel_slice", weight_dtype=torch.float32, surplus=2),
    vllm_prefill(null=None, width=2, activation="swish"),
    vllm_decode(**_LFM, table=True, spare=2),
    *(vllm_decode(**pool, out=True) for pool in _POOL_TYPES[1:]),
    vllm_decode(pool="channel_first", width=7, activation=False, length=3),
    vllm_decode(accepted=True, spare=2, activation=True),
    vllm_decode(accepted=True, spare=2, length=3, out=True),
    vllm_drafts(**_LFM),
    vllm_drafts(out=True, weight_dtype=torch.float32, surplus=2),
    vllm_drafts(pool="channel_first", width=7),
    vllm_drafts(accepted=False),
]
SGLANG = [
    *(call(**pool) for call in (sglang_prefill, sglang_decode) for pool in _POOL_TYPES),
    *(call(**_LFM, pad=7, index_dtype=torch.int64) for call in (sglang_prefill, sglang_decode)),
    sglang_prefill(slots=False, flags=False, width=5, activation=True),
    sglang_prefill(split=16, pool="paged", has_bias=False),
    sglang_prefill(split=8),
    sglang_prefill(split=48, activation=None),
    sglang_decode(slots=False, pool="paged", length=3, activation=True),
    *(sglang_decode(accepted=True, length=length) for length in (0, 3)),
    *(sglang_verify(tree=tree) for tree in (False, True)),
    *(sglang_verify(**pool, windows="sliding_cf") for pool in _POOL_TYPES[::2]),
    sglang_verify(**_LFM, windows="sliding_cf", surplus=1),
    sglang_verify(windows="cl", pool="paged"),
    sglang_verify(tree=True, windows="cl", pool="paged", index_dtype=torch.int64),
    sglang_verify(**_LFM, tree=True, surplus=1),
    sglang_verify(tree=True, windows=None),
]
DISPATCH = [
    dispatch_decode(),
    dispatch_decode(**_LFM, length=3, spare=2),
    dispatch_decode(spare=2, ring=True),
]
CALLS = VLLM + SGLANG + DISPATCH

# One of each kind, as models make them.
VLLM_STEPS = [vllm_prefill(spare=2), vllm_decode(table=True, spare=2), vllm_drafts()]
SGLANG_STEPS = [
    sglang_prefill(flags=False),
    sglang_prefill(split=16, pool="paged"),
    sglang_decode(),
    sglang_verify(windows="sliding_cf"),
    sglang_verify(tree=True),
]
STEPS = [*VLLM_STEPS, *SGLANG_STEPS, DISPATCH[0]]


def _storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage()).cpu()


def _strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]


def assert_same_effects(got, want, defined, tolerance):
    """Each is a result and the arguments that gave it. Results are compared where `defined`.

    Whole storages are compared, so a stray write shows too.
    """
    (result, arguments), (wanted, their_arguments) = got, want
    close = {"atol": tolerance, "rtol": tolerance, "equal_nan": True}
    assert (result.shape, _strides(result)) == (wanted.shape, _strides(wanted))
    assert defined.any()
    torch.testing.assert_close(result.cpu()[defined], wanted.cpu()[defined], **close)
    for name, tensor in arguments.items():
        if isinstance(tensor, torch.Tensor):
            theirs = their_arguments[name]
            is_result = theirs.data_ptr() == wanted.data_ptr()
            assert (tensor.data_ptr() == result.data_ptr()) == is_result, name
            if is_result:
                torch.testing.assert_close(_storage(tensor), _storage(theirs), **close)
            else:
                assert_same(_storage(tensor), _storage(theirs), name)


def check(call, result, arguments, dtype):
    """Against the oracle."""
    want = call.expected(dtype)
    # vLLM rounds its results to the pool's dtype too.
    eps = max(torch.finfo(each).eps for each in (dtype, call.options.get("pool_dtype", dtype)))
    assert_same_effects((result, arguments), want, ~want[0].isnan(), max(eps, 1e-5))


def count_operators(kernel, monkeypatch):
    """Returns a counter of the adapters' calls on a pool."""
    counts, run = collections.Counter(), kernel._run.pool.run

    def counted(call):
        result = run(call)  # A refused call doesn't count.
        is_tree = getattr(call, "first_child", None) is not None
        counts["tree" if is_tree else type(call).__name__.lower()] += 1
        return result

    monkeypatch.setattr(kernel._run.pool, "run", counted)
    # A plain update would otherwise go straight to the backend.
    monkeypatch.setattr(kernel._functions, "may_be_checkpointed", lambda: True)
    return counts
