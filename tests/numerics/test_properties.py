"""Drawn calls. Right ones match the oracle; wrong ones fail clearly and keep to their memory."""

from itertools import product

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from support import oracle
from support.calls import ERRORS, LENGTH, NAMES, SLOTS, valid_call
from support.cases import Conv, Prefill, Update, VarlenStates, for_oracle
from support.fused_cases import FusedConv, FusedPrefill, FusedUpdate, assert_replaces, replaced
from support.fusions import MODELS, Residual
from support.memory import LAYOUTS, Memory, Strides
from support.oracle import assert_close, assert_same
from support.table import (
    ACTIVATIONS,
    DTYPES,
    FUSIONS,
    IDS,
    INDEX_DTYPES,
    MAIN_LAYOUTS,
    Draw,
    like_its_model,
)

# `--hypothesis-profile thorough` explores further.
quick = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))

MARGINS = st.sampled_from([0, 64])  # With none, a memory checker sees reads as well.
WRITABLE = st.sampled_from(["cf", "cl"]) | st.sampled_from(list(LAYOUTS))
READABLE = WRITABLE | st.builds(Strides, *[st.integers(0, 40)] * 4)
CHANNELS = st.sampled_from([4, 8, 16, 136]) | st.integers(0, 20)
LENGTHS = st.lists(st.integers(0, 6) | st.integers(0, 70), max_size=6).map(tuple)


def maybe(strategy):
    return st.none() | strategy


def tuples(strategy, size):
    return st.tuples(*[strategy] * size)


@st.composite
def cases(draw):
    kind = draw(st.sampled_from([Conv, Conv, Update, Prefill, VarlenStates]))
    rows, channels, length = draw(st.tuples(st.integers(0, 3), CHANNELS, st.integers(0, 300)))
    options = {
        "layout": READABLE,
        "dtype": st.sampled_from(DTYPES),
        "width": st.integers(1, 8) | st.integers(1, 40),
        "dilation": st.just(1) | st.integers(1, 9),
        "activation": st.sampled_from(ACTIVATIONS),
        "bias": st.booleans(),
        **{f"{name}_dtype": maybe(st.sampled_from(DTYPES)) for name in ("weight", "bias", "state")},
        "index_dtype": st.sampled_from(INDEX_DTYPES),
        "state_layout": WRITABLE,
        "side_layout": WRITABLE,
    }
    sequences = rows
    if kind in (Prefill, VarlenStates) or (kind is Conv and draw(st.booleans())):
        lengths = draw(LENGTHS)
        rows, sequences, length = 1, len(lengths), sum(lengths) + draw(st.integers(0, 9))
        options["lengths"] = st.just(lengths)
    shape = rows, channels, length
    if kind is Conv:
        options["initial"], options["dout_layout"] = st.booleans(), maybe(READABLE)
        options["final"] = maybe(st.sampled_from(["new", "given", "aliased"]))
        ids = draw(st.one_of(st.none(), st.none(), st.sampled_from(IDS)))
        options["ids"] = st.just(ids)
        if ids and "lengths" in options:  # Both kinds of boundaries are legal only without states.
            options |= {"initial": st.just(False), "final": st.none()}
    if kind in (Update, Prefill):
        slots = st.permutations(range(-2, sequences + 1)).map(lambda all_: tuple(all_[:sequences]))
        options["slots"], options["spare_columns"] = maybe(slots), st.integers(0, 9)
        options["pad_slot_id"] = maybe(st.integers(-1, sequences))
        options["out"] = maybe(WRITABLE)
    if kind is Update and draw(st.booleans()):
        options |= {"layout": WRITABLE, "out": st.sampled_from([None, "x"])}
    if kind is Update:
        shape = draw(st.sampled_from([shape[:2], (rows, channels, length % 21), shape]))
        options["ring"] = maybe(tuples(st.integers(-50, 50), rows))
    if kind is Prefill:
        options["resumed"] = maybe(tuples(st.integers(0, 1), sequences))
    if kind is VarlenStates:
        shape, options["state_len"] = (length, channels), st.integers(0, 12)
    return draw(st.builds(kind, st.just(shape), **options))


@quick
@given(case=cases(), margin=MARGINS)
def test_any_valid_call_matches_the_oracle(kernel, target, case, margin):
    case.check(kernel, target.device, margin)


@st.composite
def fused_cases(draw):
    """A drawn case with a fusion. Half of them are moved to where the fused kernels serve."""
    case = draw(cases().filter(lambda case: not isinstance(case, VarlenStates)))
    fusion = draw(st.sampled_from([each for kind in FUSIONS.values() for each in kind]))
    channels = sum(getattr(fusion, "sizes", ())) or max(case.shape[1], 8)
    shape = case.shape[0], channels, *case.shape[2:]
    options = {"fusion": fusion, "shape": shape}
    if getattr(case, "out", None) == "x" and fusion != Residual():
        options["out"] = "cl"
    if draw(st.booleans()):
        options |= {"layout": "cl" if len(shape) == 3 else "cf", "width": 4, "dilation": 1}
        options |= {"dtype": draw(st.sampled_from(DTYPES[:2])), "activation": fusion.activation}
    kind = {Conv: FusedConv, Update: FusedUpdate, Prefill: FusedPrefill}[type(case)]
    return kind(**vars(case) | options)


@settings(quick, max_examples=quick.max_examples // 2)
@given(case=fused_cases(), margin=MARGINS)
def test_any_fused_call_matches_the_code_that_it_replaces(kernel, target, case, margin):
    case.check(kernel, target.device, margin)


@st.composite
def draft_cases(draw):
    """The table's generator keeps the slots, counts and windows consistent."""
    options = {
        "width": st.integers(1, 8) | st.integers(1, 12),
        "dilation": st.just(1) | st.integers(1, 3),
        **{f"{name}_dtype": maybe(st.sampled_from(DTYPES)) for name in ("weight", "bias")},
        "state_layout": WRITABLE,
        "side_layout": WRITABLE,
        "out": maybe(WRITABLE),
    }
    if draw(st.booleans()):
        options |= {f"{name}_dtype": st.sampled_from(DTYPES) for name in ("state", "window")}
    options = draw(st.fixed_dictionaries(options))
    layout = draw(READABLE)
    if layout in LAYOUTS and draw(st.booleans()):
        options["out"] = "x"
    generator = Draw(draw(st.integers(0, 2**32)))
    return generator.draft(draw(CHANNELS), draw(st.integers(1, 12)), layout, **options)


@settings(quick, max_examples=quick.max_examples // 2)
@given(case=draft_cases(), margin=MARGINS)
def test_any_valid_draft_matches_the_oracle(kernel, target, case, margin):
    case.check(kernel, target.device, margin)


SPOILERS = {
    "two more axes": lambda tensor: tensor[None, None],
    "no axes": lambda tensor: tensor.flatten()[0],
    "complex": lambda tensor: tensor.to(torch.complex64),
    "int16": lambda tensor: tensor.to(torch.int16),
    "a list": lambda tensor: tensor.tolist(),
    "sparse": lambda tensor: tensor.cpu().to_sparse().to(tensor.device),
}
# These would put the blame for a wrong `x` on the others.
MISMATCHES = {
    "meta": lambda tensor: tensor.to("meta"),
    "longer": lambda tensor: torch.cat([tensor, tensor], -2 if tensor.dim() > 2 else 0),
}


@quick
@given(name=st.sampled_from(NAMES), training=st.booleans(), data=st.data())
def test_any_wrong_argument_is_named_and_nothing_is_written(kernel, target, name, training, data):
    memory = Memory(target.device, margin=64)
    function, arguments = valid_call(kernel, memory, name)
    tensors = [key for key, value in arguments.items() if isinstance(value, torch.Tensor)]
    argument = data.draw(st.sampled_from(tensors))
    spoilers = SPOILERS if argument == "x" else SPOILERS | MISMATCHES
    free = {"longer"} if argument == "cu_seqlens" else set()
    spoil = spoilers[data.draw(st.sampled_from(sorted(set(spoilers) - free)))]
    wrong = spoil(arguments[argument])
    arguments.get("bias", arguments["x"]).requires_grad_(training)
    with pytest.raises(ERRORS, match=rf"\b{argument}\b"):
        function(**arguments | {argument: wrong})
    memory.assert_unchanged()


def hostile_values(dtype, length):
    limits = torch.iinfo(dtype)
    edges = [limits.min, limits.max, 2**31 - 1, *([2**31, 2**32, 2**32 + 1] * (limits.bits == 64))]
    return st.integers(-2, SLOTS + 1) | st.integers(-3, length + 3) | st.sampled_from(edges)


def unfused_call(kernel, memory, draw):
    name = draw(st.sampled_from(["fn", "ragged", "update", "prefill", "varlen_states"]))
    layout, dilation = draw(st.sampled_from(MAIN_LAYOUTS)), draw(st.sampled_from([1, 1, 2, 4]))
    # Long sequences have kernels of their own.
    length = draw(st.sampled_from([LENGTH, 300])) if name in ("ragged", "prefill") else LENGTH
    return name, length, None, *valid_call(kernel, memory, name, layout, dilation, length)


def fused_call(kernel, memory, draw):
    name = draw(st.sampled_from(["fn", "ragged", "update", "prefill"]))
    fusion, channels, width = draw(st.sampled_from(MODELS))
    length = draw(st.sampled_from({"fn": [LENGTH, 16], "update": [1, 3]}.get(name, [LENGTH, 45])))
    function, arguments = valid_call(kernel, memory, name, "cl", 1, length, fusion, channels, width)
    if draw(st.booleans()):  # These keep a call off the fast backward and the fast decode.
        for key in ("initial_states", "return_final_states", "cache_seqlens"):
            arguments.pop(key, None)
    return name, length, fusion, function, arguments


@quick
@pytest.mark.parametrize("make_call", [unfused_call, fused_call], ids=["unfused", "fused"])
@given(dtype=st.sampled_from(INDEX_DTYPES), margin=MARGINS, data=st.data())
def test_no_index_value_leads_outside_a_tensor(kernel, target, make_call, dtype, margin, data):
    memory = Memory(target.device, margin=margin)
    name, length, fusion, function, arguments = make_call(kernel, memory, data.draw)
    arguments.pop("final_states_out", None)
    indices = [key for key, value in arguments.items() if getattr(value, "dtype", 0) == torch.int32]
    for key in data.draw(st.sets(st.sampled_from(indices), min_size=1).map(sorted)):
        values = data.draw(tuples(hostile_values(dtype, length), arguments[key].numel()), label=key)
        arguments[key] = memory.place(torch.tensor(values).view(arguments[key].shape), dtype)

    offsets, slots = (
        arguments[key].tolist() if key in arguments else [0]
        for key in ("cu_seqlens", "conv_state_indices")
    )
    bad_offsets = offsets != sorted(offsets) or offsets[0] != 0 or offsets[-1] > length
    culprits = ["cu_seqlens"] * bad_offsets + ["conv_state_indices"] * (max(slots) >= SLOTS)
    if culprits and target.checks_index_values:
        with pytest.raises(ERRORS, match="|".join(culprits)):
            function(**arguments)
        memory.assert_unchanged()
        return

    pool, wanted = arguments.get("conv_state"), for_oracle(arguments)
    wanted.pop("return_final_states", None)
    pool_copy = {} if pool is None else {"conv_state": pool.clone()}
    trained = ("x", "weight", "initial_states") if name in ("fn", "ragged") else ()
    leaves = [arguments[key].requires_grad_() for key in trained if key in arguments]
    results = tree_leaves(function(**arguments))
    if leaves:
        torch.autograd.grad(results, leaves, [torch.ones_like(result) for result in results])
    memory.assert_unchanged(but=pool)

    repeated_slot = len(slots) == 2 and 0 <= slots[0] == slots[1] < SLOTS
    if bad_offsets or repeated_slot:  # The values are unspecified.
        return
    if name == "varlen_states":
        assert_same(results[0], oracle.varlen_states(**wanted))
    elif fusion:
        wanted = replaced(fusion, function, **arguments | pool_copy | {"fuse": None})
        count = len(fusion.normalised)
        assert_replaces(fusion, results[:count], wanted[:count], arguments["x"])
        states = results[count:] if pool is None else [pool]
        assert_same(states, [*wanted[count:], *pool_copy.values()])
    else:
        want, want_states = getattr(oracle, "conv" if pool is None else name)(**wanted)
        assert_close(results[0], want)
        assert_same(results[1] if pool is None else pool, want_states)


def prefills_with_slots_past_the_pool():
    """One such sequence covers a whole tile, and another is shorter than the history."""
    sequences = {"lengths": (15, 37, 2, 0, 9), "slots": (1, 3, 4, 3, 0), "pool": 3}
    for width, layout in product((2, 4, 7), MAIN_LAYOUTS):
        yield Prefill((1, 8, 64), width=width, state_layout=layout, **sequences)
    for (fusion, channels, width), dilation in product(MODELS, (1, 2)):
        options = like_its_model(fusion, width) | sequences
        yield FusedPrefill((1, channels, 64), dilation=dilation, **options)


@pytest.mark.parametrize("case", list(prefills_with_slots_past_the_pool()), ids=str)
def test_a_slot_past_the_pool_gives_nan_and_spares_the_others(kernel, target, case):
    if target.checks_index_values:
        with pytest.raises(ERRORS, match="conv_state_indices"):
            case.check(kernel, target.device)
    else:
        case.check(kernel, target.device)


@pytest.mark.parametrize("offsets", [(0, 5, 300), (290, 7, 2**31 - 1), (-9, 400, 20)], ids=str)
def test_a_long_prefill_with_a_slot_past_the_pool(kernel, target, offsets):
    memory = Memory(target.device)
    function, arguments = valid_call(kernel, memory, "prefill", "cf", dilation=4, length=300)
    arguments["cu_seqlens"] = memory.place(offsets, torch.int32)
    arguments["conv_state_indices"] = memory.place([-1, SLOTS], torch.int32)
    if target.checks_index_values:
        with pytest.raises(ERRORS, match=r"cu_seqlens|conv_state_indices"):
            function(**arguments)
    else:
        out = function(**arguments)
        if offsets[0] == 0:
            assert (out[..., :5] == 0).all()
            assert out[..., 5:].isnan().all()
    memory.assert_unchanged()
