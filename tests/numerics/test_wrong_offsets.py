"""A GPU can't raise for wrong values in `cu_seqlens`, so it gives NaN."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support.fusions import MODELS
from support.graphs import compiled
from support.oracle import assert_same

LENGTH = 48
WRONG = {
    "no leading 0": [20, 30, LENGTH],
    "no sequence": [LENGTH],
    "negative start": [-1, 20, LENGTH],
    "decrease": [0, 30, 20, LENGTH],
    "decrease at the end": [0, LENGTH, 40],
    "past the end": [0, 20, LENGTH + 1],
    "past 32 bits": [0, 20, 2**32 + LENGTH],
    "late decrease": [0] * 200 + [30, 20, LENGTH],
    "very late decrease": [0] * 1024 + [30, 20, LENGTH],
}
# One for each forward kernel, and for each way to its states.
FORMS = {
    "fast": {},
    "dilated": {"dilation": 2},
    "channel-first": {"layout": "cf"},
    "wide": {"width": 9},
    "one tap": {"width": 1},
    **{str(fusion): {"fusion": fusion, "channels": d, "width": w} for fusion, d, w in MODELS},
}
each_form = pytest.mark.parametrize("form", FORMS)


@pytest.fixture
def call_on(kernel, target, valid, monkeypatch):
    """A function that returns a call with given offsets. They reach the CPU's formulas too."""
    if target.checks_index_values and target.backend == "native":
        pytest.skip("the CPU's kernels raise")
    monkeypatch.setattr(kernel._core.checks, "_has_readable_values", lambda indices: False)

    def call_on(name, form, offsets, slots=None):
        call = valid(name.replace("draft", "prefill"), length=LENGTH, **FORMS[form])
        call["cu_seqlens"] = call.memory.place(offsets, torch.int64)
        for key in ("initial_states", "final_states_out", "has_initial_state"):
            call.pop(key, None)
        if "conv_state" in call:
            _, channels, columns = call["conv_state"].shape
            call["conv_state"] = call.memory.randn((len(offsets), channels, columns - 1))
            indices = None if slots is None else call.memory.place(slots, torch.int32)
            call["conv_state_indices"] = indices
        if name == "draft":
            call.function = kernel.causal_conv1d_draft
        return call

    return call_on


def is_all_nan(results):
    return all(result.isnan().all() for result in tree_leaves(results))


@each_form
@pytest.mark.parametrize("with_final", [False, True], ids=["stateless", "final"])
def test_a_convolution_is_nan(call_on, form, with_final):
    for name, offsets in WRONG.items():
        assert is_all_nan(call_on("ragged", form, offsets)(return_final_states=with_final)), name


@pytest.mark.parametrize("form", ["fast", str(MODELS[0][0])])
def test_a_compiled_convolution_is_nan(call_on, form):
    torch.compiler.reset()
    call = call_on("ragged", form, WRONG["decrease"])
    assert is_all_nan(compiled(call.function)(**call))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_varlen_states_are_nan(call_on, requires_grad):
    for name, offsets in WRONG.items():
        call = call_on("varlen_states", "fast", offsets)
        assert is_all_nan(call(x=call["x"].requires_grad_(requires_grad))), name


@each_form
@pytest.mark.parametrize("with_slots", [False, True], ids=["own", "slots"])
def test_a_prefill_is_nan_and_spares_its_pool(call_on, form, with_slots):
    for name, offsets in WRONG.items():
        call = call_on("prefill", form, offsets, range(len(offsets) - 1) if with_slots else None)
        assert is_all_nan(call()), name
        call.memory.assert_unchanged()


@each_form
def test_a_draft_is_nan_where_its_offsets_are_wrong(call_on, form):
    for offsets, slots, columns in [
        (WRONG["no leading 0"], None, slice(0, 30)),
        (WRONG["no sequence"], None, slice(0, LENGTH)),
        (WRONG["negative start"], None, slice(0, 20)),
        (WRONG["decrease"], None, slice(0, 20)),
        (WRONG["decrease at the end"], None, slice(0, 40)),
        (WRONG["past the end"], None, slice(20, LENGTH)),
        (WRONG["past 32 bits"], None, slice(20, LENGTH)),
        # Padding before a live sequence must have right offsets too.
        ([3, 5, 9], [-1, 2], slice(0, 5)),
        ([0, 2, 9, 4, 6], [0, -1, 1, 2], slice(2, 4)),
    ]:
        outs = tree_leaves(call_on("draft", form, offsets, slots)())
        assert is_all_nan([out[..., columns] for out in outs]), offsets


@each_form
@pytest.mark.parametrize("name", ["prefill", "draft"])
def test_stale_offsets_in_the_padding_change_nothing(call_on, name, form):
    live = [0, 2, 9, 30]
    for stale in ([0] * 9, [-1] * 5, [40, 5, 20, 99, 1], [7, 2**32 + 3] * 150):
        slots, empty = [1, -1, 0] + [-1] * len(stale), live[-1:] * len(stale)
        call, right = (call_on(name, form, live + rest, slots) for rest in (stale, empty))
        assert_same((call(), call["conv_state"]), (right(), right["conv_state"]))
