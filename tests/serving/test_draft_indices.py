"""Wrong values in a draft's indices. The CPU raises, and a GPU spoils only their own sequence."""

import dataclasses
import random
from itertools import pairwise, product, repeat

import pytest
import torch

from support import oracle
from support.cases import for_oracle
from support.draft_cases import Draft, LinkedDraft
from support.fused_cases import FusedDraft
from support.fusions import MODELS
from support.memory import Memory, twin
from support.oracle import assert_close, assert_same, exact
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
FUSED_CASES = {
    str(fusion): FusedDraft(
        **like_its_model(fusion, width), **SEQUENCES | {"shape": (1, channels, 10)}, **COUNTS
    )
    for fusion, channels, width in MODELS
}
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
    for (kind, case), (name, fault) in product((CASES | FUSED_CASES).items(), FAULTS):
        field = "windows" if "window" in name else [*fault][-1 if name == "conv_state" else 0]
        if getattr(case, field):
            yield pytest.param(name, dataclasses.replace(case, **fault), id=f"{kind}-{name}")


@pytest.mark.parametrize(("name", "case"), list(wrong_cases()))
def test_a_sequence_that_does_not_fit(kernel, target, name, case):
    if not target.checks_index_values:
        case.check(kernel, target.device)
        return
    memory = Memory(target.device)
    arguments = case.arguments(memory)
    if isinstance(case, FusedDraft):
        arguments["fuse"] = case.fusion.of(kernel)
    with pytest.raises(ValueError, match=rf"^{name}\b"):
        case.function(kernel)(**arguments, out=arguments["x"] if case.out == "x" else None)
    memory.assert_unchanged()


def spoil(arguments, draw):
    """Gives one or two entries of the index tensors any value."""
    indices = [
        value
        for name, value in arguments.items()
        if isinstance(value, torch.Tensor) and not value.is_floating_point() and "out" not in name
    ]
    for tensor in draw.choices(indices, k=draw.choice([1, 1, 2])):
        limits = torch.iinfo(tensor.dtype)
        edges = [limits.min, limits.max, 2**31 - 1, *[2**31, 2**32, 2**32 + 1] * (limits.bits > 32)]
        value = draw.choice(edges) if draw.random() < 0.4 else draw.randint(-2, 11)
        tensor[tuple(draw.randrange(size) for size in tensor.shape)] = value


def hostile_calls(case, device, rounds):
    draw = random.Random(str(case))
    for _ in range(rounds):
        memory = Memory(device, margin=draw.choice([0, 64]))
        index_dtype = draw.choice([torch.int32, torch.int64])
        arguments = dataclasses.replace(case, index_dtype=index_dtype).arguments(memory)
        spoil(arguments, draw)
        memory.remember()
        yield memory, arguments


class Reading:
    """What is wrong in a ragged call: the arguments to blame."""

    def __init__(self, arguments):
        def values(name, default):
            return repeat(default) if arguments[name] is None else arguments[name].tolist()

        offsets, slots = (arguments[name].tolist() for name in ("cu_seqlens", "conv_state_indices"))
        pool, windows = arguments["conv_state"], arguments["windows"]
        spare = pool.shape[2] - arguments["weight"].shape[1] + 1
        count_name = "num_accepted" if "num_accepted" in arguments else "num_rejected"
        self.names = ["conv_state_indices"] * (max(slots) >= len(pool))
        self.is_specified = False
        if offsets != sorted(offsets) or offsets[0] or offsets[-1] > arguments["x"].shape[2]:
            self.names.append("cu_seqlens")
            return
        used, counts, rows = [], values(count_name, 0), values("window_indices", -1)
        for (begin, end), slot, count, row in zip(pairwise(offsets), slots, counts, rows):
            if begin == end or slot < 0:
                continue
            used += [("slot", slot), *[("row", row)] * (row >= 0)]
            parents = arguments["parents"][0, begin:end].tolist() if "parents" in arguments else []
            faults = {"parents": any(not 0 <= parents[t] < t for t in range(1, len(parents)))}
            least = int(count_name == "num_accepted")
            faults[count_name] = not least <= count <= least + spare
            faults["conv_state"] = least and end - begin > spare + 1
            if windows is not None:
                faults["windows"] = end - begin > windows.shape[1]
                faults["window_indices"] = row >= len(windows)
            self.names += [name for name, is_wrong in faults.items() if is_wrong]
        self.is_specified = len(set(used)) == len(used)


@pytest.mark.parametrize("kind", CASES)
def test_no_index_value_leads_outside_a_tensor(kernel, target, kind):
    draft = CASES[kind].function(kernel)
    for memory, arguments in hostile_calls(CASES[kind], target.device, rounds=30):
        reading, wanted = Reading(arguments), for_oracle(arguments)
        if arguments["windows"] is not None:  # A plain copy of sliding ones wouldn't overlap.
            wanted["windows"] = twin(arguments["windows"], exact)
        if reading.names and target.checks_index_values:
            with pytest.raises(ValueError, match=rf"^({'|'.join(reading.names)})\b"):
                draft(**arguments)
            memory.assert_unchanged()
            continue
        out = draft(**arguments)
        pool, windows = arguments["conv_state"], arguments["windows"]
        memory.assert_unchanged(but=[pool, windows])
        if not reading.is_specified:
            continue

        want, want_pool = oracle.draft(**wanted)
        assert_close(out, want, "out")
        assert_same(pool, want_pool, "conv_state")
        if windows is not None:
            assert_same(windows, wanted["windows"], "windows")


@pytest.mark.parametrize("width", [4, 6, 9])
def test_no_link_leads_outside_a_tensor(kernel, target, width):
    """Links may also name a token twice. Whichever wins, it is an earlier token."""
    case = LinkedDraft((3, 8, 6), width=width, state_layout="cf", tree="random", windows="cf")
    for memory, arguments in hostile_calls(case, target.device, rounds=15):
        names = "x", "conv_state", "weight", "bias", "activation"
        tree = {name: arguments[name] for name in ("first_child", "next_sibling", "parents_out")}
        wanted = for_oracle({name: arguments[name] for name in (*names, "windows")})
        out = kernel._draft.engine_draft(
            *(arguments[name] for name in names), **tree, windows=arguments["windows"]
        )
        written = [arguments[name] for name in ("conv_state", "windows", "parents_out")]
        memory.assert_unchanged(but=written)
        parents = tree["parents_out"].cpu()
        assert ((parents >= 0) & (parents < torch.arange(6).clamp(min=1))).all()
        want, want_pool = oracle.draft(**wanted, parents=parents)
        assert_close(out, want, "out")
        assert_same(written[0], want_pool, "conv_state")
        assert_same(written[1], wanted["windows"], "windows")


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
