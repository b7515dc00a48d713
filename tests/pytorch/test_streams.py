"""CUDA graphs, streams and devices."""

import dataclasses

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support.calls import flat_conv, leaves
from support.cases import Conv, Prefill, Update, VarlenStates, assert_does, on_the_oracle
from support.draft_cases import Draft
from support.fusions import MODELS, UNFUSED
from support.graphs import capture
from support.memory import MAIN_LAYOUTS, Memory
from support.oracle import assert_close, assert_same


def every_function(kernel, memory, layout, fusion=UNFUSED, channels=16, width=4):
    """A step that calls each, forward and backward. Also its floats, and its offsets."""
    dtype = torch.float32 if fusion == UNFUSED else torch.bfloat16
    inputs = leaves(memory, (1, channels, 300), dtype, layout, width, sequences=2, fusion=fusion)
    x, weight, bias, states = floats = [each.detach() for each in inputs]
    offsets = memory.place([0, 7, 300], torch.int32)
    ids = memory.place(torch.arange(300)[None] // 70, torch.int32)
    options = {"weight": weight, "activation": fusion.activation, "fuse": fusion.of(kernel)}

    def step():
        results, pool = [], states.clone()
        for cuts, count in (({}, 1), ({"seq_idx": ids}, 1), ({"cu_seqlens": offsets}, 2)):
            learned = [each.detach().requires_grad_() for each in (x, weight, bias, states[:count])]
            outs = flat_conv(kernel, fusion, **cuts)(*learned)
            values = [out.detach() for out in outs]
            results += [*values, *torch.autograd.grad(outs, learned, values)]
        results.append(kernel.causal_conv1d_prefill(x, pool, cu_seqlens=offsets, **options))
        results += [kernel.causal_conv1d_update(x[..., :n], pool, **options) for n in (1, 2)]
        return results, pool, kernel.causal_conv1d_varlen_states(x[0].T, offsets, 3)

    return step, floats, offsets


def assert_finite_and(compare, results, wanted):
    assert all(want.isfinite().all() for want in tree_leaves(wanted))
    compare(results, wanted)


FORMS = [(layout, UNFUSED, 16, width) for layout in MAIN_LAYOUTS for width in (4, 12)]


@pytest.mark.parametrize("form", FORMS + [("cl", *model) for model in MODELS], ids=str)
def test_a_graph_replays_with_new_values_and_offsets(kernel, target, memory, form):
    step, floats, offsets = every_function(kernel, memory, *form)
    replay = capture(step, target.device)
    for middle in (0, 150):
        for tensor in floats:
            tensor.copy_(memory.values(*tensor.shape))
        offsets.copy_(torch.tensor([0, middle, 290]))
        compare = assert_same if target.backend == "native" else assert_close
        assert_finite_and(compare, replay(), step())


CHAINS = {"lengths": (4, 4, 1), "slots": (1, 2, 3), "rejected": (0, 0, 0), "tree": "chain"}
STARS = {"lengths": (2, 1, 4), "slots": (3, 0, 1), "rejected": (3, 0, 1), "tree": "star"}
POOL = {"spare_columns": 1, "pool": 8, "state_layout": "cf"}
DRAFTS = {"spare_columns": 3, "pool": 4, "windows": "cl", "spare_steps": 1, "pad_slot_id": 0}


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        (Update((4, 64), "cf", slots=(1, 2, 3, 4), **POOL), {"slots": (5, -1, 0, -1)}),
        (Update((2, 32, 4), spare_columns=3, ring=(0, 0)), {"ring": (5, 9)}),
        (Draft((1, 16, 9), out="cl", **CHAINS, **DRAFTS), STARS),
    ],
    ids=["slots", "rings", "drafts"],
)
def test_a_graph_replays_with_new_indices_and_padding(kernel, memory, case, changes):
    arguments = case.arguments(memory)
    out = memory.randn(case.shape, layout=case.out) if case.out else None
    replay = capture(lambda: case.function(kernel)(**arguments, out=out), memory.device)
    for name, value in dataclasses.replace(case, **changes).arguments(memory).items():
        if isinstance(value, torch.Tensor):
            arguments[name].copy_(value)
    if case.out:
        out.zero_()
    assert_does(on_the_oracle(case.name, arguments), replay(), arguments)


@pytest.mark.gpu
def test_work_goes_to_the_current_stream(kernel, layout):
    step, (x, *_), _ = every_function(kernel, Memory("cuda"), layout)
    late = x.clone()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()  # Loading a kernel or allocating might sync, which would hide a wrong stream.
        x.fill_(torch.nan)
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)
        x.copy_(late)
        assert_finite_and(assert_close, step(), step())


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    "case",
    [
        Conv((2, 16, 300), initial=True, final="new"),
        Update((2, 16), "cf"),
        Prefill((1, 16, 30), lengths=(9, 21)),
        Draft((2, 16, 4), tree="random", windows="cf"),
        VarlenStates((30, 16), "cf", lengths=(9, 21)),
    ],
    ids=str,
)
def test_tensors_on_a_device_that_is_not_the_current_one(kernel, case):
    with torch.cuda.device(0):
        case.check(kernel, "cuda:1")
        assert torch.cuda.current_device() == 0


@pytest.mark.large
def test_each_kernel_waits_for_the_one_before(kernel, native, layout):
    """A GPU may start a launch early, and only the kernel's own wait keeps it off stale input."""
    memory = Memory(native.device)
    x, pool = memory.randn((2, 256, 2048), layout=layout), memory.randn((2, 256, 3))
    weight = memory.place(memory.values(256, 4) / 2, torch.bfloat16)

    def chain(pause):
        y, states, filters = x, pool.clone(), weight
        for _ in range(3):
            y, _ = kernel.causal_conv1d_fn(y, weight, None, None, states, True, states)
            pause()
            kernel.causal_conv1d_update(y[..., -1], states, weight)
            pause()
            kernel.causal_conv1d_draft(y[..., -3:], states, weight, out=y[..., -3:])
            pause()
            y, filters, _, states = kernel.cpp_functions.causal_conv1d_bwd_function(
                y, weight, None, y, None, states, states, None, True, True
            )
            pause()
        return y, states, filters

    wanted = chain(torch.cuda.synchronize if native.device == "cuda" else lambda: None)
    replay = capture(lambda: chain(lambda: None), native.device)
    for results in (chain(lambda: None), replay(), replay()):
        assert_finite_and(assert_same, results, wanted)
