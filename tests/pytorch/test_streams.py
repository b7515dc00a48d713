"""CUDA graphs, streams and devices."""

from functools import partial

import pytest
import torch

from support import oracle
from support.calls import flat_conv, leaves
from support.cases import Conv, Prefill, Update, VarlenStates, for_oracle
from support.draft_cases import Draft
from support.fusions import MODELS, UNFUSED
from support.graphs import capture
from support.memory import Memory
from support.oracle import assert_close, assert_same
from support.table import MAIN_LAYOUTS


class Step:
    """Every function, forward and backward, on tensors whose values can be replaced."""

    def __init__(self, kernel, device, layout, width):
        self.kernel, self.memory = kernel, Memory(device)
        shapes = (1, 16, 300), (16, width), (2, 16, width - 1)
        self.floats = [self.memory.randn(shape, torch.float32, layout) for shape in shapes]
        self.offsets = self.memory.place([0, 7, 300], torch.int32)
        self.seq_idx = self.memory.place(torch.arange(300)[None] // 70, torch.int32)

    def __call__(self):
        kernel, (x, weight, states), ragged = self.kernel, self.floats, {"cu_seqlens": self.offsets}
        conv = partial(kernel.causal_conv1d_fn, return_final_states=True)
        learned = [tensor.detach().requires_grad_() for tensor in self.floats]
        out, final = conv(*learned[:2], initial_states=learned[2], **ragged)
        pools = states.clone(), states.clone()
        return (
            out.detach(),
            final.detach(),
            *torch.autograd.grad((out, final), learned, (x, states)),
            *conv(x, weight, seq_idx=self.seq_idx),
            kernel.causal_conv1d_update(x[..., :2], pools[0], weight),
            kernel.causal_conv1d_prefill(x, pools[1], weight, **ragged),
            *pools,
            kernel.causal_conv1d_varlen_states(x[0].T, self.offsets, 3),
        )

    def check(self, results):
        """Against an eager step. The case table compares such calls with the oracle."""
        wanted = self()
        assert all(want.isfinite().all() for want in wanted)
        assert_close(results, wanted)


@pytest.mark.parametrize("width", [4, 12])
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_a_graph_replays_with_new_values_and_offsets(kernel, target, layout, width):
    step = Step(kernel, target.device, layout, width)
    replay = capture(step, target.device)
    for middle in (0, 150):
        for tensor in step.floats:
            tensor.copy_(step.memory.values(*tensor.shape))
        step.offsets.copy_(torch.tensor([0, middle, 290]))
        step.check(replay())


@pytest.mark.parametrize(("fusion", "channels", "width"), [(UNFUSED, 16, 4), *MODELS], ids=str)
def test_a_graph_replays_the_same_bits(kernel, native, fusion, channels, width):
    """With new values, forward and backward, so gradients are repeatable too."""
    memory = Memory(native.device)
    tensors = leaves(memory, (1, channels, 70), torch.bfloat16, width=width, fusion=fusion)
    inputs = [each.detach() for each in tensors]
    x, weight, _, states = inputs
    offsets = memory.place([0, 70], torch.int32)
    options = {"weight": weight, "activation": fusion.activation, "fuse": fusion.of(kernel)}

    def step():
        learned = [each.detach().requires_grad_() for each in inputs]
        results, pool = flat_conv(kernel, fusion)(*learned), states.clone()
        values = [result.detach() for result in results]
        prefilled = kernel.causal_conv1d_prefill(x, pool, cu_seqlens=offsets, **options)
        decoded = kernel.causal_conv1d_update(x[..., 0], pool, **options)
        gradients = torch.autograd.grad(results, learned, values)
        return *values, *gradients, *fusion.outputs(prefilled), *fusion.outputs(decoded), pool

    replay = capture(step, native.device)
    x.copy_(memory.values(*x.shape))
    offsets[1] = 50
    for got, want in zip(replay(), step(), strict=True):
        assert want.isfinite().all()
        assert_same(got, want)


def test_a_graph_replays_drafts_with_new_trees_counts_and_padding(kernel, target):
    memory = Memory(target.device)
    shared = {"spare_columns": 3, "pool": 4, "windows": "cl", "spare_steps": 1, "pad_slot_id": 0}
    first, second = (
        Draft((1, 16, 9), lengths=lengths, slots=slots, rejected=counts, tree=tree, **shared)
        for lengths, slots, counts, tree in (
            ((4, 4, 1), (1, 2, 3), (0, 0, 0), "chain"),
            ((2, 1, 4), (3, 0, 1), (3, 0, 1), "star"),
        )
    )
    arguments, out = first.arguments(memory), memory.randn(first.shape, layout="cl")
    replay = capture(lambda: kernel.causal_conv1d_draft(**arguments, out=out), target.device)
    for name, value in second.arguments(memory).items():
        if isinstance(value, torch.Tensor):
            arguments[name].copy_(value)
    out.zero_()
    wanted = for_oracle(arguments)
    want, want_pool = oracle.draft(**wanted)
    assert_close(replay(), want)
    assert_same(arguments["conv_state"], want_pool)
    assert_same(arguments["windows"], wanted["windows"])


@pytest.mark.gpu
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_work_goes_to_the_current_stream(kernel, layout):
    step = Step(kernel, "cuda", layout, 4)
    x, late = step.floats[0], step.floats[0].clone()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()  # Loading a kernel or allocating might sync, which would hide a wrong stream.
        x.fill_(torch.nan)
        torch.cuda.synchronize()
        torch.cuda._sleep(100_000_000)
        x.copy_(late)
        step.check(step())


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
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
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
        for got, want in zip(results, wanted):
            assert want.isfinite().all()
            assert_same(got, want)
