"""Drawn calls. Right ones match the oracle, and those with wrong indices keep to their memory."""

import dataclasses

import pytest
import torch
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves

from support import oracle
from support.calls import SLOTS, valid_call
from support.cases import VarlenStates, for_oracle
from support.fusions import MODELS, Residual, assert_replaces, replaced
from support.memory import LAYOUTS, MAIN_LAYOUTS, Memory, Strides
from support.oracle import assert_close, assert_same
from support.table import ACTIVATIONS, DTYPES, FUSIONS, IDS, INDEX_DTYPES, Draw

# `--hypothesis-profile thorough` explores further.
quick = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))

MARGINS = st.sampled_from([0, 64])  # With none, a memory checker sees reads as well.


class Shrinkable(Draw):
    """Takes its choices from Hypothesis, which can then simplify a case that fails."""

    def __init__(self, data):
        super().__init__(data.draw(st.integers(0, 2**32)))
        self.choice = lambda values: data.draw(st.sampled_from(values))


def up_to(most, least=0):
    return list(range(least, most + 1))


WRITABLE = [MAIN_LAYOUTS, list(LAYOUTS)]
FILTERS = {"width": [up_to(8, 1), up_to(40, 1)], "dilation": [1, up_to(9, 1)]}
DRAFT_FILTERS = {"width": [up_to(8, 1), up_to(12, 1)], "dilation": [1, up_to(3, 1)]}
OPTIONS = {"activation": ACTIVATIONS, "state_layout": WRITABLE, "side_layout": WRITABLE}
OPTIONS |= {f"{name}_dtype": [None, DTYPES] for name in ("weight", "bias", "state")}


def any_case(draw):
    shape = rows, channels, length = draw.pick((up_to(3), [[4, 8, 16, 136], up_to(20)], up_to(300)))
    lengths = draw.pick(([up_to(6), up_to(70)],) * draw.choice(up_to(6)))
    ragged = lengths, draw.choice(up_to(9))
    readable = [WRITABLE, Strides(*draw.pick((up_to(40),) * 4))]
    layout, kind = draw.pick((readable, ["conv", "ragged", "update", "prefill", "draft", "states"]))
    conv = OPTIONS | FILTERS | {"dout_layout": [None, readable]}
    outs = [None, WRITABLE, *["x"] * (layout in LAYOUTS and kind != "prefill")]
    pool = OPTIONS | FILTERS | {"spare_columns": up_to(9), "pad_slot_id": [None, up_to(6, -1)]}
    if kind == "conv":
        return draw.conv(shape, layout, **conv)
    if kind == "ragged":  # Both kinds of boundaries are legal only without states.
        both = {"ids": IDS, "initial": False, "final": None}
        return draw.ragged(channels, ragged, layout, **conv, **draw.choice([{}, {}, both]))
    if kind == "update":
        shapes = [shape[:2], (rows, channels, length % 21), shape]
        return draw.update(shapes, layout, out=outs, **pool)
    if kind == "prefill":
        return draw.prefill(channels, ragged, layout, out=outs, **pool)
    if kind == "draft":
        own = {"window_dtype": [None, DTYPES], "out": outs, **DRAFT_FILTERS}
        return draw.draft(channels, up_to(12, 1), layout, **OPTIONS, **own)
    own = {"index_dtype": INDEX_DTYPES, "lengths": lengths, "state_len": up_to(12)}
    return draw.case(VarlenStates, (sum(lengths) + ragged[1], channels), layout, DTYPES, **own)


def with_a_fusion(draw, case):
    """Half of them are moved to where the fused kernels serve."""
    fusion = draw.pick(list(FUSIONS.values()))
    channels = sum(getattr(fusion, "sizes", ())) or max(case.shape[1], 8)
    changes = {"fusion": fusion, "shape": (case.shape[0], channels, *case.shape[2:])}
    if getattr(case, "out", None) == "x" and fusion != Residual():
        changes["out"] = "cl"
    if draw.choice([False, True]):
        changes |= {"layout": "cl" if len(case.shape) == 3 else "cf", "width": 4, "dilation": 1}
        changes |= {"dtype": draw.choice(DTYPES[:2]), "activation": fusion.activation}
    return dataclasses.replace(case, **changes)


@settings(quick, max_examples=2 * quick.max_examples)
@given(data=st.data(), margin=MARGINS, is_fused=st.sampled_from([False, False, False, True]))
def test_any_valid_call_is_right(kernel, target, data, margin, is_fused):
    case = any_case(draw := Shrinkable(data))
    if is_fused and not isinstance(case, VarlenStates):
        case = with_a_fusion(draw, case)
    note(case)
    case.check(kernel, target.device, margin)


def hostile_values(dtype, length):
    limits = torch.iinfo(dtype)
    edges = [limits.min, limits.max, 2**31 - 1, *([2**31, 2**32, 2**32 + 1] * (limits.bits == 64))]
    return st.integers(-2, SLOTS + 1) | st.integers(-3, length + 3) | st.sampled_from(edges)


def unfused_call(kernel, memory, draw):
    name = draw(st.sampled_from(["fn", "ragged", "update", "prefill", "varlen_states"]))
    layout, dilation = draw(st.sampled_from(MAIN_LAYOUTS)), draw(st.sampled_from([1, 1, 2, 4]))
    # Long sequences have kernels of their own.
    length = draw(st.sampled_from([12, 300])) if name in ("ragged", "prefill") else 12
    call = valid_call(kernel, memory, name, dilation=dilation, length=length, layout=layout)
    return name, length, None, call


def fused_call(kernel, memory, draw):
    name = draw(st.sampled_from(["fn", "ragged", "update", "prefill"]))
    model = draw(st.sampled_from(MODELS))
    length = draw(st.sampled_from({"fn": [12, 16], "update": [1, 3]}.get(name, [12, 45])))
    call = valid_call(kernel, memory, name, *model, length=length)
    if draw(st.booleans()):  # These keep a call off the fast backward and the fast decode.
        for key in ("initial_states", "return_final_states", "cache_seqlens"):
            call.pop(key, None)
    return name, length, model[0], call


@quick
@pytest.mark.parametrize("make_call", [unfused_call, fused_call], ids=["unfused", "fused"])
@given(dtype=st.sampled_from(INDEX_DTYPES), margin=MARGINS, data=st.data())
def test_no_index_value_leads_outside_a_tensor(kernel, target, make_call, dtype, margin, data):
    memory = Memory(target.device, margin=margin)
    name, length, fusion, call = make_call(kernel, memory, data.draw)
    call.pop("final_states_out", None)
    indices = [key for key, value in call.tensors.items() if value.dtype == torch.int32]
    for key in data.draw(st.sets(st.sampled_from(indices), min_size=1).map(sorted)):
        values = [data.draw(hostile_values(dtype, length)) for _ in range(call[key].numel())]
        call[key] = memory.place(torch.tensor(values).view(call[key].shape), dtype)

    keys = "cu_seqlens", "conv_state_indices"
    offsets, slots = (call[key].tolist() if key in call else [0] for key in keys)
    bad_offsets = offsets != sorted(offsets) or offsets[0] != 0 or offsets[-1] > length
    culprits = ["cu_seqlens"] * bad_offsets + ["conv_state_indices"] * (max(slots) >= SLOTS)
    if culprits and target.checks_index_values:
        call.refuses("|".join(culprits))
        return

    pool, wanted = call.get("conv_state"), for_oracle(call)
    wanted.pop("return_final_states", None)
    pool_copy = {} if pool is None else {"conv_state": pool.clone()}
    trained = ("x", "weight", "initial_states") if name in ("fn", "ragged") else ()
    leaves = [call[key].requires_grad_() for key in trained if key in call]
    results = tree_leaves(call())
    if leaves:
        torch.autograd.grad(results, leaves, [torch.ones_like(result) for result in results])
    memory.assert_unchanged(but=pool)

    repeated_slot = len(slots) == 2 and 0 <= slots[0] == slots[1] < SLOTS
    if bad_offsets or repeated_slot:  # The values are unspecified.
        return
    if name == "varlen_states":
        assert_same(results[0], oracle.varlen_states(**wanted))
    elif fusion:
        wanted = replaced(fusion, call.function, **call | pool_copy | {"fuse": None})
        count = len(fusion.normalised)
        assert_replaces(fusion, results[:count], wanted[:count], call["x"])
        states = results[count:] if pool is None else [pool]
        assert_same(states, [*wanted[count:], *pool_copy.values()])
    else:
        want, want_states = getattr(oracle, "conv" if pool is None else name)(**wanted)
        assert_close(results[0], want)
        assert_same(results[1] if pool is None else pool, want_states)


@pytest.mark.parametrize("offsets", [(0, 5, 300), (290, 7, 2**31 - 1), (-9, 400, 20)], ids=str)
def test_a_long_prefill_with_a_slot_past_the_pool(target, valid, offsets):
    call = valid("prefill", dilation=4, length=300, layout="cf")
    call["cu_seqlens"] = call.memory.place(offsets, torch.int32)
    call["conv_state_indices"] = call.memory.place([-1, SLOTS], torch.int32)
    if target.checks_index_values:
        call.refuses("cu_seqlens|conv_state_indices")
        return
    out = call()
    assert offsets[0] or ((out[..., :5] == 0).all() and out[..., 5:].isnan().all())
    call.memory.assert_unchanged()
