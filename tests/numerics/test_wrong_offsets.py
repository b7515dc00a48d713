"""A GPU can't raise for wrong values in `cu_seqlens`, so it gives NaN."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support.calls import valid_call
from support.fusions import MODELS
from support.memory import Memory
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
def memory(kernel, target, monkeypatch):
    """Lets wrong offsets reach the formulas on the CPU too."""
    if target.checks_index_values and target.backend == "native":
        pytest.skip("the CPU's kernels raise")
    monkeypatch.setattr(kernel._core.checks, "_has_readable_values", lambda indices: False)
    return Memory(target.device)


def call_on(kernel, memory, name, form, offsets, slots=None):
    like = "prefill" if name == "draft" else name
    function, arguments = valid_call(kernel, memory, like, length=LENGTH, **FORMS[form])
    arguments["cu_seqlens"] = memory.place(offsets, torch.int64)
    for key in ("initial_states", "final_states_out", "has_initial_state", "conv_state_indices"):
        arguments.pop(key, None)
    if "conv_state" in arguments:
        channels, width = arguments["weight"].shape
        shape = len(offsets), channels, (width - 1) * arguments["dilation"]
        arguments["conv_state"] = memory.randn(shape)
    if slots is not None:
        arguments["conv_state_indices"] = memory.place(slots, torch.int32)
    return kernel.causal_conv1d_draft if name == "draft" else function, arguments


def is_all_nan(results):
    return all(result.isnan().all() for result in tree_leaves(results))


@each_form
@pytest.mark.parametrize("with_final", [False, True], ids=["stateless", "final"])
def test_a_convolution_is_nan(kernel, memory, form, with_final):
    for name, offsets in WRONG.items():
        function, arguments = call_on(kernel, memory, "ragged", form, offsets)
        assert is_all_nan(function(**arguments | {"return_final_states": with_final})), name


@pytest.mark.parametrize("form", ["fast", str(MODELS[0][0])])
def test_a_compiled_convolution_is_nan(kernel, memory, form):
    torch.compiler.reset()
    function, arguments = call_on(kernel, memory, "ragged", form, WRONG["decrease"])
    assert is_all_nan(torch.compile(function, fullgraph=True, backend="aot_eager")(**arguments))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_varlen_states_are_nan(kernel, memory, requires_grad):
    for name, offsets in WRONG.items():
        function, arguments = call_on(kernel, memory, "varlen_states", "fast", offsets)
        arguments["x"].requires_grad_(requires_grad)
        assert is_all_nan(function(**arguments)), name


@each_form
@pytest.mark.parametrize("with_slots", [False, True], ids=["own", "slots"])
def test_a_prefill_is_nan_and_spares_its_pool(kernel, memory, form, with_slots):
    for name, offsets in WRONG.items():
        slots = list(range(len(offsets) - 1)) if with_slots else None
        function, arguments = call_on(kernel, memory, "prefill", form, offsets, slots)
        assert is_all_nan(function(**arguments)), name
    memory.assert_unchanged()


@each_form
def test_a_draft_is_nan_where_its_offsets_are_wrong(kernel, memory, form):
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
        function, arguments = call_on(kernel, memory, "draft", form, offsets, slots)
        outs = tree_leaves(function(**arguments))
        assert is_all_nan([out[..., columns] for out in outs]), offsets


@each_form
@pytest.mark.parametrize("name", ["prefill", "draft"])
def test_stale_offsets_in_the_padding_change_nothing(kernel, memory, name, form):
    live = [0, 2, 9, 30]
    for stale in ([0] * 9, [-1] * 5, [40, 5, 20, 99, 1], [7, 2**32 + 3] * 150):
        slots = [1, -1, 0] + [-1] * len(stale)
        function, arguments = call_on(kernel, memory, name, form, live + stale, slots)
        right = {
            "cu_seqlens": memory.place(live + live[-1:] * len(stale), torch.int64),
            "conv_state": arguments["conv_state"].clone(),
        }
        assert_same(function(**arguments), function(**arguments | right))
        assert_same(arguments["conv_state"], right["conv_state"])
