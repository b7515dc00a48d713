"""Wrong values in a pool's indices. The CPU raises, and a GPU spoils only their own sequence."""

import dataclasses
import random
from itertools import pairwise, product, repeat

import pytest
import torch

from support.calls import Call
from support.cases import Prefill, Update, assert_does, for_oracle, on_the_oracle
from support.draft_cases import Draft, LinkedDraft
from support.fusions import MODELS
from support.memory import MAIN_LAYOUTS, Memory
from support.table import FLOAT_FILTER, like_its_model

SEQUENCES = {"shape": (1, 8, 10), "lengths": (3, 4, 0, 2), "slots": (2, 0, 1, 3), "pool": 4}
COUNTS = {"spare_columns": 3, "rejected": (3, 0, 0, 1)}
ENGINE_COUNTS = {"spare_columns": 3, "accepted": (4, 1, 1, 2)}
WINDOWS = {"tree": "random", "windows": "cf", "window_rows": (1, 2, 3, 0), "window_pool": 4}
SLIDING = {"tree": None, "windows": "sliding_cf"}
# One for each kind of kernel.
CASES = {
    "chains": Draft(out="x", **SEQUENCES, **COUNTS),
    "engine_chains": Draft(out="x", **SEQUENCES, **ENGINE_COUNTS),
    "matrix": Draft(state_layout="cf", **SEQUENCES, **WINDOWS),
    "sliding": Draft(state_layout="cf", **SEQUENCES, **WINDOWS | SLIDING),
    "columns": Draft(**FLOAT_FILTER, **SEQUENCES, **COUNTS, **WINDOWS | {"windows": "cl"}),
    "elements": Draft(layout="cf", width=6, out="cl", **SEQUENCES, **COUNTS, **WINDOWS),
    "general": Draft(width=9, **SEQUENCES, **COUNTS, **WINDOWS),
}
FUSED_CASES = [
    Draft(**like_its_model(fusion, width) | SEQUENCES | COUNTS | {"shape": (1, channels, 10)})
    for fusion, channels, width in MODELS
]
# The argument that the error names, and what makes the second sequence wrong.
FAULTS = [
    ("conv_state_indices", {"slots": (2, 4, 1, 3)}),
    ("num_rejected", {"rejected": (3, -1, 0, 1)}),
    ("num_rejected", {"rejected": (3, 4, 0, 1)}),
    ("num_rejected", {"rejected": (3, 2**32, 0, 1), "index_dtype": torch.int64}),
    ("parents", {"tree": "wrong"}),
    ("num_accepted", {"accepted": (4, 0, 1, 2)}),
    ("num_accepted", {"accepted": (4, 5, 1, 2)}),
    ("num_accepted", {"accepted": (4, 2**32 + 1, 1, 2), "index_dtype": torch.int64}),
    ("conv_state", {"spare_columns": 2, "accepted": (3, 1, 1, 2)}),
    ("windows", {"spare_steps": -1}),
    ("window_indices", {"window_rows": (1, 4, 3, 0)}),
]


def wrong_cases():
    for case, (name, fault) in product([*CASES.values(), *FUSED_CASES], FAULTS):
        field = "windows" if "window" in name else [*fault][-1 if name == "conv_state" else 0]
        if getattr(case, field):
            yield name, dataclasses.replace(case, **fault)
    yield "conv_state_indices", Update((3, 64, 1), slots=(2, 9, 0), pool=3)
    # One such sequence covers a whole tile, and another is shorter than the history.
    past = {"lengths": (15, 37, 2, 0, 9), "slots": (1, 3, 4, 3, 0), "pool": 3}
    for width, layout in product((2, 4, 7), MAIN_LAYOUTS):
        yield "conv_state_indices", Prefill((1, 8, 64), width=width, state_layout=layout, **past)
    for (fusion, channels, width), dilation in product(MODELS, (1, 2)):
        options = like_its_model(fusion, width) | past
        yield "conv_state_indices", Prefill((1, channels, 64), dilation=dilation, **options)


@pytest.mark.parametrize(("name", "case"), list(wrong_cases()), ids=str)
def test_a_sequence_that_does_not_fit(kernel, target, memory, name, case):
    if not target.checks_index_values:
        case.check(kernel, target.device)
        return
    call = Call(case.function(kernel), memory, case.arguments(memory))
    fuse = case.fusion.of(kernel)
    call.refuses(rf"^{name}\b", ValueError, fuse=fuse, out=call["x"] if case.out == "x" else None)


def hostile_calls(kernel, case, device, rounds):
    """In each, one or two entries of the index tensors have any value."""
    draw = random.Random(str(case))
    for _ in range(rounds):
        memory = Memory(device, margin=draw.choice([0, 64]))
        limits = torch.iinfo(dtype := draw.choice([torch.int32, torch.int64]))
        edges = [limits.min, limits.max, 2**31 - 1, *[2**31, 2**32, 2**32 + 1] * (limits.bits > 32)]
        arguments = dataclasses.replace(case, index_dtype=dtype).arguments(memory)
        call = Call(case.function(kernel), memory, arguments)
        indices = [v for k, v in call.tensors.items() if v.dtype == dtype and k != "parents_out"]
        for tensor in draw.choices(indices, k=draw.choice([1, 1, 2])):
            value = draw.choice(edges) if draw.random() < 0.4 else draw.randint(-2, 11)
            tensor[tuple(draw.randrange(size) for size in tensor.shape)] = value
        memory.remember()
        yield call


def judge(call):
    """The arguments of a ragged call that are wrong, and whether its results are specified."""

    def values(name, default):
        return repeat(default) if call[name] is None else call[name].tolist()

    offsets, slots = (call[name].tolist() for name in ("cu_seqlens", "conv_state_indices"))
    pool, windows = call["conv_state"], call["windows"]
    spare = pool.shape[2] - call["weight"].shape[1] + 1
    count_name, least = ("num_accepted", 1) if "num_accepted" in call else ("num_rejected", 0)
    names = ["conv_state_indices"] * (max(slots) >= len(pool))
    if offsets != sorted(offsets) or offsets[0] or offsets[-1] > call["x"].shape[2]:
        return [*names, "cu_seqlens"], False
    used, counts, rows = [], values(count_name, 0), values("window_indices", -1)
    for (begin, end), slot, count, row in zip(pairwise(offsets), slots, counts, rows):
        if begin == end or slot < 0:
            continue
        used += [("slot", slot), *[("row", row)] * (row >= 0)]
        parents = call["parents"][0, begin:end].tolist() if "parents" in call else []
        faults = {"parents": any(not 0 <= parents[t] < t for t in range(1, len(parents)))}
        faults[count_name] = not least <= count <= least + spare
        faults["conv_state"] = least and end - begin > spare + 1
        if windows is not None:
            faults["windows"] = end - begin > windows.shape[1]
            faults["window_indices"] = row >= len(windows)
        names += [name for name, is_wrong in faults.items() if is_wrong]
    return names, len(set(used)) == len(used)


@pytest.mark.parametrize("kind", CASES)
def test_no_index_value_leads_outside_a_tensor(kernel, target, kind):
    for call in hostile_calls(kernel, CASES[kind], target.device, rounds=30):
        names, is_specified = judge(call)
        if names and target.checks_index_values:
            call.refuses(rf"^({'|'.join(names)})\b", ValueError)
            continue
        wanted, out = is_specified and on_the_oracle("draft", call), call()
        call.memory.assert_unchanged(but=[call["conv_state"], call["windows"]])
        if wanted:
            assert_does(wanted, out, call)


@pytest.mark.parametrize("width", [4, 6, 9])
def test_no_link_leads_outside_a_tensor(kernel, target, width):
    """Links may also name a token twice. Whichever wins, it is an earlier token."""
    case = LinkedDraft((3, 8, 6), width=width, state_layout="cf", tree="random", windows="cf")
    for call in hostile_calls(kernel, case, target.device, rounds=15):
        before = for_oracle({k: call[k] for k in ("x", "conv_state", "weight", "bias", "windows")})
        out, parents = call(), call["parents_out"].cpu()
        call.memory.assert_unchanged(but=[call["conv_state"], call["windows"], call["parents_out"]])
        assert ((parents >= 0) & (parents < torch.arange(6).clamp(min=1))).all()
        wanted = on_the_oracle("draft", before | {"activation": "silu", "parents": parents})
        assert_does(wanted, out, call)


def test_padding_needs_no_valid_count_where_slots_are_not_given(kernel, target):
    x, pool = torch.ones(2, 2, 1, 2, device=target.device)
    counts = torch.tensor([-1, 0], device=target.device)
    out = kernel.causal_conv1d_draft(x, pool, x[0], num_rejected=counts, pad_slot_id=0)
    assert out.tolist() == [[[0, 0]], [[2, 2]]]


def test_a_draft_with_no_tokens_still_has_its_indices_checked(kernel, target):
    if not target.checks_index_values:
        pytest.skip("only the CPU raises for index values")
    x, pool, weight = torch.ones(1, 1, 0), torch.ones(1, 1, 1), torch.ones(1, 2)
    for name, values in (("conv_state_indices", [9]), ("cu_seqlens", [0, 5])):
        with pytest.raises(ValueError, match=f"^{name}"):
            kernel.causal_conv1d_draft(x, pool, weight, **{name: torch.tensor(values)})
