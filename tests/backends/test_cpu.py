"""What is particular to the CPU backend: its threads, its conversions and its sigmoid."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, permutations, product

import pytest
import torch
import torch.nn.functional as F

from support.cases import Conv, Prefill, Update, VarlenStates
from support.draft_cases import Draft
from support.memory import Memory, bytes_allocated
from support.oracle import assert_same

LENGTHS = (700, 0, 1, 2, 2600, 0, 0, 31, 33, 900)
TOKENS = sum(LENGTHS) + 70


@pytest.fixture(autouse=True)
def _cpu_library(kernel):
    if kernel.backend_for("cpu") != "cpu":
        pytest.skip("this build has no CPU library")
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def many_tasks(layout):
    yield Conv((2, 48, 2100), layout, final="aliased", ids="rare")
    yield Conv((1, 528, 700), layout, torch.float32, width=3, dilation=40, final="aliased")
    yield Conv((1, 32, TOKENS), layout, torch.float16, lengths=LENGTHS, final="aliased")
    yield Prefill((1, 32, TOKENS), layout, lengths=LENGTHS, spare_columns=1)
    yield Update((2, 32, 2100), layout, spare_columns=70, ring=(5, -1))
    yield Prefill((1, 32, TOKENS), layout, lengths=LENGTHS, pad_slot_id=0, out="cl_odd")
    yield Update((2, 32, 2100), layout, out="x")
    drafts = {"tree": "deep", "windows": layout, "spare_columns": 5, "rejected": (0, 5, 2) * 6}
    yield Draft((18, 530, 6), layout, state_layout=layout, out="x", **drafts)
    yield VarlenStates((TOKENS, 32), layout, lengths=LENGTHS)
    # Spans that begin just before a sequence, inside its history, and just after that.
    for first in (4070, 4100, 4112, 4114, 4120):
        lengths = (first, 0, 8226 - first)
        yield Conv((1, 9, 8226), layout, dilation=9, lengths=lengths, final="aliased")
    yield Conv((2, 50, 333), layout, dout_layout="cf" if layout == "cl" else "cl")
    yield Conv((9, 50, 37), layout, width=7, initial=True, final="new", state_layout="cf")
    for columns in (2, 3, 4, 7):
        yield Update((70, 530), "cf", width=columns, spare_columns=1, state_layout=layout)


def short_steps(layout):
    """Two blocks of channels, the first of whole vectors and the second not."""
    step = partial(Update, state_layout=layout, slots=(2, -1, 0))
    for width, columns in product((1, 2, 3, 4, 5), (2, 3, 4)):
        if columns >= width - 1:
            yield step((3, 530), "cf", width=width, spare_columns=columns - width + 1)
    for dtype, state_dtype in permutations((torch.float32, torch.float16, torch.bfloat16), 2):
        yield step((3, 530), "cf", dtype, state_dtype=state_dtype, bias=False)
    yield step((3, 530), "cf", width=2, dilation=3)
    yield step((3, 530), "cf", spare_columns=1, ring=(4, 0, 1))
    yield step((3, 530, 3), "cl", width=7, spare_columns=40)
    yield Conv((3, 530, 1), state_layout=layout, final="aliased", ids="scattered")
    sequences = {"lengths": (1, 1, 2, 0, 2), "resumed": (1, 0, 1, 1, 0)}
    yield Prefill((1, 530, 6), state_layout=layout, **sequences)


CASES = [*many_tasks("cf"), *many_tasks("cl")]
CASES += chain(*map(short_steps, ["cf", "cl", "cf_odd", "cl_odd"]))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_matches_the_oracle_on_several_threads(kernel, case):
    torch.set_num_threads(3)
    case.check(kernel, "cpu")


@pytest.mark.parametrize("shape", [(3, 300, 1500), (1, 21, 9001), (40, 530, 7)], ids=str)
def test_results_have_the_same_bits_for_any_thread_count(kernel, shape, layout):
    memory = Memory("cpu")
    shapes = [shape, (shape[1], 4), (shape[1],)]
    leaves = [memory.randn(shape, torch.float32, layout).requires_grad_() for shape in shapes]
    dout = memory.randn(shape, torch.float32, layout)

    def results(threads):
        torch.set_num_threads(threads)
        out = kernel.causal_conv1d_fn(*leaves, activation="silu")
        return out, *torch.autograd.grad(out, leaves, dout)

    wanted = results(1)
    for threads in (2, 3, 7, 64):
        assert all(map(torch.equal, results(threads), wanted))


@pytest.mark.large
def test_a_long_input_needs_little_memory_beyond_the_results(kernel, layout):
    x = Memory("cpu").randn((1, 512, 16384), layout=layout).requires_grad_()
    weight = torch.ones(512, 4, requires_grad=True)

    def step():
        torch.autograd.grad(kernel.causal_conv1d_fn(x, weight), [x, weight], x.detach())

    assert 2 <= bytes_allocated("cpu", step) / x.nbytes < 2.05


@pytest.mark.skipif(
    sys.platform != "linux" or "backend: OpenMP" not in torch.__config__.parallel_info(),
    reason="counts OpenMP's threads in /proc",
)
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_obeys_set_num_threads(kernel, threads):
    x, weight = torch.ones(1, 256, 4096), torch.ones(256, 4)
    kernel.causal_conv1d_fn(x, weight)

    def helpers_started():
        torch.set_num_threads(threads)
        before = set(os.listdir("/proc/self/task"))
        kernel.causal_conv1d_fn(x, weight)
        return len(set(os.listdir("/proc/self/task")) - before)

    # A new thread gets an OpenMP team of its own, which starts at its first parallel loop.
    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(helpers_started).result() == threads - 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_converts_as_torch_does(kernel, dtype):
    def through_state(values, state_dtype):
        state = torch.empty(1, len(values), 1, dtype=state_dtype)
        kernel.causal_conv1d_update(values[None], state, torch.ones(len(values), 1))
        return state.flatten()

    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_same(through_state(every_value, torch.float32), every_value)

    # Each way to round either format: the upper 20 bits in full, then on, over and under a tie.
    upper = torch.arange(-(2**19), 2**19, dtype=torch.int32) << 12
    floats = torch.cat([upper, upper + 1, upper + 0xFFF]).view(torch.float32)
    assert_same(through_state(floats, dtype), floats)


def test_silu_is_accurate_for_inputs_of_any_size(kernel):
    sizes = torch.cat([torch.linspace(0, 100, 40_000), torch.logspace(-30, 38, 2_000)])
    x = torch.cat([sizes, -sizes])[None, None].requires_grad_()
    out = kernel.causal_conv1d_fn(x, torch.ones(1, 1), activation="silu")
    want = F.silu(x.double())
    # Rounding x * log2(e) to float32 costs the exponential up to |x| roundings.
    roundings = 4 + (-x).clamp(min=0)
    assert ((out - want).abs() <= roundings * 2**-23 * want.abs() + 1e-35).all()
    gradients = [torch.autograd.grad(result.sum(), x)[0] for result in (out, want)]
    torch.testing.assert_close(*gradients, rtol=0, atol=2e-6)
