"""What is particular to the CPU backend: its threads, its conversions and its sigmoid."""

import time
from functools import partial
from itertools import chain, permutations, product

import pytest
import torch
import torch.nn.functional as F

from cases import Conv, Prefill, Update, VarlenStates
from memory import Memory
from oracle import assert_same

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
    yield VarlenStates((TOKENS, 32), layout, lengths=LENGTHS)
    yield Conv((2, 50, 333), layout, dout_layout="cf" if layout == "cl" else "cl")
    yield Conv((9, 50, 37), layout, width=7, initial=True, final="new", state_layout="cf")
    for columns in (2, 3, 4, 7):
        yield Update((70, 530), "cf", width=columns, spare_columns=1, state_layout=layout)


@pytest.mark.parametrize("case", [*many_tasks("cf"), *many_tasks("cl")], ids=str)
def test_work_cut_among_threads_matches_the_oracle(kernel, case):
    torch.set_num_threads(3)
    case.check(kernel, "cpu")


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
    yield Prefill(
        (1, 530, 6), lengths=(1, 1, 2, 0, 2), resumed=(1, 0, 1, 1, 0), state_layout=layout
    )


@pytest.mark.parametrize(
    "case", [*chain(*map(short_steps, ["cf", "cl", "cf_odd", "cl_odd"]))], ids=str
)
def test_steps_shorter_than_the_state_match_the_oracle(kernel, case):
    case.check(kernel, "cpu")


@pytest.mark.parametrize("layout", ["cf", "cl"])
def test_results_have_the_same_bits_for_any_thread_count(kernel, layout):
    memory = Memory("cpu")
    shapes = [(3, 300, 1500), (300, 4), (300,)]
    leaves = [memory.randn(shape, torch.float32, layout).requires_grad_() for shape in shapes]
    dout = memory.randn(shapes[0], torch.float32, layout)

    def results(threads):
        torch.set_num_threads(threads)
        out = kernel.causal_conv1d_fn(*leaves, activation="silu")
        return out, *torch.autograd.grad(out, leaves, dout)

    wanted = results(1)
    for threads in (2, 3, 7):
        assert all(map(torch.equal, results(threads), wanted))


@pytest.mark.large  # a sanitizer's own work would count
@pytest.mark.parametrize("threads", [1, 2])
def test_obeys_set_num_threads(kernel, threads):
    x, weight = torch.ones(1, 256, 4096), torch.ones(256, 200)
    torch.set_num_threads(threads)
    kernel.causal_conv1d_fn(x, weight)  # outlasts the spinning of threads that were just in use
    own, everyone = time.thread_time(), time.process_time()
    for _ in range(8):
        kernel.causal_conv1d_fn(x, weight)
    share = (time.thread_time() - own) / (time.process_time() - everyone)
    assert (share > 0.8) == (threads == 1)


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
