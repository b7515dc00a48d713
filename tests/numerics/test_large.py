"""Model sizes, offsets past 32 bits, and more rows or channels than one axis of a grid holds."""

import dataclasses
import mmap

import pytest
import torch
from filelock import FileLock

from support import oracle
from support.cases import Conv, Prefill, Update, assert_does, beside_the_oracle, on_the_oracle
from support.fusions import REAL_MODELS, Split, are_fused, replaced
from support.memory import MAIN_LAYOUTS, Memory
from support.oracle import assert_close, assert_same, exact
from support.table import CARRIED, like_its_model

MANY = 70_000


@pytest.fixture
def alone(tmp_path_factory):
    """One such test at a time, among all of pytest's workers."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "causal-conv1d-large.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture
def not_interpreted(target):
    if target.is_interpreted_triton:
        pytest.skip("Triton's interpreter has no grid to exceed, and would take hours")


def need_gpu_memory(gibibytes):
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


def spread_out(memory, shape, strides):
    """Random bfloat16 values. On the CPU, only the pages that hold them take up memory."""
    size = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    assert size > 2**32
    if memory.device == "cpu":
        pages = mmap.mmap(-1, 2 * size, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            pages.madvise(mmap.MADV_NOHUGEPAGE)
        storage = torch.frombuffer(pages, dtype=torch.bfloat16)
    else:
        need_gpu_memory(9)
        storage = torch.zeros(size, dtype=torch.bfloat16, device=memory.device)
    return storage.as_strided(shape, strides).copy_(memory.randn(shape)).detach()


def check_channels(kernel, x, channels, dx=None):
    """Compares some channels with the oracle. `x` serves as `dout` too, to save memory."""
    memory = Memory(x.device)
    weight, bias = memory.randn((x.shape[1], 4)), memory.randn(x.shape[1:2])
    leaves = [exact(t).requires_grad_() for t in (x[:, channels], weight[channels], bias[channels])]
    want, _ = oracle.conv(*leaves, activation="silu")
    assert_close(kernel.causal_conv1d_fn(x, weight, bias, activation="silu")[:, channels], want)

    backward = kernel.cpp_functions.causal_conv1d_bwd_function
    dx, dweight, dbias, _ = backward(x, weight, bias, x, None, None, None, dx, False, True)
    wanted = oracle.gradients([want], leaves, [leaves[0].detach()])
    assert_close((dx[:, channels], dweight[channels], dbias[channels]), wanted)


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((2, 8, 16), (2**32, 16, 1)),
        ((2, 8, 16), (2**32, 1, 8)),
        ((1, 9, 16), (0, 2**29, 1)),
        ((1, 8, 33), (0, 1, 2**27)),
    ],
    ids=["cf-rows", "cl-rows", "channels", "times"],
)
def test_strides_past_32_bits(kernel, memory, alone, shape, strides):
    x, dx = spread_out(memory, shape, strides), spread_out(memory, shape, strides)
    check_channels(kernel, x, slice(None), dx)


@pytest.mark.parametrize("strides", [(2**32, 160, 1), (160, 2**29, 1)], ids=["rows", "channels"])
def test_a_long_history_with_strides_past_32_bits(kernel, memory, alone, strides):
    x, weight = spread_out(memory, (2, 9, 160), strides), memory.randn((9, 7))
    arguments = {"x": x, "weight": weight, "activation": "silu", "dilation": 2}
    assert_close(*beside_the_oracle(kernel.causal_conv1d_fn, arguments, [x.detach()]))


@pytest.mark.parametrize("strides", [(2**32, 1, 4), (4, 1, 2**29)], ids=["batch", "times"])
def test_a_later_parts_gradient_with_strides_past_32_bits(kernel, native, alone, strides):
    memory, fusion = Memory(native.device), Split((4, 4))
    x, weight = memory.randn((2, 8, 10), layout="cl").requires_grad_(), memory.randn((8, 4))
    douts = memory.randn((2, 4, 10), layout="cl"), spread_out(memory, (2, 4, 10), strides)
    options = {"activation": "silu", "dilation": 2}
    outs = kernel.causal_conv1d_fn(x, weight, **options, fuse=fusion.of(kernel))
    exact_x = exact(x).requires_grad_()
    wanted = replaced(fusion, oracle.conv, exact_x, weight=exact(weight), **options)[:2]
    (want,) = oracle.gradients(wanted, [exact_x], map(exact, douts))
    assert_close(torch.autograd.grad(outs, x, douts)[0], want)


@pytest.mark.large
def test_many_tokens_at_a_wide_pitch(kernel, memory, alone):
    x = spread_out(memory, (1, 8, 116_600), (0, 1, 36_864))
    check_channels(kernel, x, slice(None))
    cu_seqlens = memory.place([0, 5, 116_600], torch.int32)
    states = kernel.causal_conv1d_varlen_states(x[0].T, cu_seqlens, 3)
    assert_same(states[1], x[0, :, -3:])


@pytest.mark.parametrize("function", ["update", "prefill"])
def test_a_slot_past_32_bits(kernel, memory, alone, function):
    arguments = {
        "x": memory.randn((1, 8, 1)),
        "conv_state": spread_out(memory, (4097, 8, 3), (2**20, 3, 1)),
        "weight": memory.randn((8, 4)),
        "conv_state_indices": memory.place([4096], torch.int32),
    }
    if function == "prefill":
        arguments["cu_seqlens"] = memory.place([0, 1], torch.int32)
    wanted = on_the_oracle(function, arguments)
    assert_does(wanted, getattr(kernel, f"causal_conv1d_{function}")(**arguments), arguments)


@pytest.mark.gpu
@pytest.mark.large
def test_an_output_past_32_bits(kernel, alone, layout):
    if kernel.backend_for("cuda") == "pytorch":
        pytest.skip("the PyTorch path would need several copies of x")
    need_gpu_memory(20)
    channels, length = 2**14, 2**18 + 64
    x = torch.randn(channels * length, dtype=torch.bfloat16, device="cuda")
    x = x.view(1, channels, length) if layout == "cf" else x.view(1, length, channels).mT
    check_channels(kernel, x, [0, channels - 1])


@pytest.mark.large
def test_a_launch_plan_whose_threads_would_count_past_32_bits(kernel, gpu, alone):
    need_gpu_memory(4)
    # With a thread for each row and phase, the count would wrap to almost nothing.
    dilation = 9
    rows = 2**32 // dilation + 1
    one = torch.ones((), dtype=torch.bfloat16, device="cuda", requires_grad=True)
    x, weight = one.expand(rows, 1, 1), torch.full((1, 8), 3.0, device="cuda", requires_grad=True)
    out = kernel.causal_conv1d_fn(x, weight, dilation=dilation)
    dx, dweight = torch.autograd.grad(out, (x, weight), x.detach())
    assert (out == 3).all()
    assert (dx == 3).all()
    assert dweight.tolist() == [pytest.approx([0] * 7 + [rows], rel=2e-5)]


class LargeConv(Conv):
    """The oracle takes a few of its channels."""

    def _check(self, kernel, memory):
        arguments, padding, state_shape = self._arguments(memory)
        upstream = [self._dout(memory, self.shape, padding, None)]
        upstream += [self._states(memory, state_shape)] if self.final else []
        count = self.shape[1]
        some = [each % count for each in (0, 1, 127, 128, count // 2 + 2, count // 2 + 3, -1)]
        assert_close(*beside_the_oracle(kernel.causal_conv1d_fn, arguments, upstream, some))


IDS, OFFSETS = {"ids": "packed"}, {"lengths": (1, 699, 0, 3, 1345, 13_946)}


@pytest.mark.large
@pytest.mark.parametrize(
    ("dtype", "width", "dilation", "alignment", "cuts"),
    [
        (torch.bfloat16, 4, 1, "slice", {}),
        (torch.bfloat16, 4, 1, "by2", IDS),
        (torch.bfloat16, 7, 1, "slice", OFFSETS),
        (torch.bfloat16, 3, 1, "by2", {}),
        (torch.bfloat16, 7, 1, "slice", {}),
        (torch.bfloat16, 7, 2, "slice", {}),
        (torch.bfloat16, 8, 40, "offset", OFFSETS),
        *((torch.float16, 4, 3, "slice", cuts) for cuts in ({}, IDS)),
        (torch.float16, 3, 1, "offset", OFFSETS),
        *((torch.float32, 4, 1, "slice", cuts) for cuts in ({}, OFFSETS)),
        (torch.float32, 8, 1, "slice", IDS),
        (torch.float32, 16, 1, "slice", {}),
    ],
    ids=str,
)
def test_model_sizes(kernel, native, layout, dtype, width, dilation, alignment, cuts):
    """A launch plan gives each thread a long stretch only when the input fills the device."""
    channels = 72 if native.device == "cpu" else 4_104
    shape = (1, channels, 16_003) if cuts is OFFSETS else (4, channels, 4_001)
    own = {"state_layout": layout, "bias": False, **cuts, **CARRIED}
    layout = "cf" if (layout, alignment) == ("cf", "slice") else f"{layout}_{alignment}"
    LargeConv(shape, layout, dtype, width, dilation, **own).check(kernel, native.device)


WAVES = [
    *(LargeConv((8, channels, 2051)) for channels in (4104, 4100)),
    LargeConv((4, 8192, 2051), **IDS),
    LargeConv((1, 8192, 8203), lengths=(333,) * 24, index_dtype=torch.int64),
    LargeConv((1, 4104, 1501), lengths=(333,) * 4, index_dtype=torch.int64),
    *(
        LargeConv((515, 4104, length), layout, state_layout=layout, initial=initial)
        for length, layout in [(1, "cl"), (6, "cl"), (13, "cl"), (2, "cf"), (25, "cf")]
        for initial in (False, True)
    ),
]


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", WAVES, ids=str)
def test_many_waves_of_blocks(kernel, case, dtype):
    """The blocks of such a plan take unequal shares, or several turns."""
    dataclasses.replace(case, dtype=dtype, bias=False).check(kernel, "cuda")


def fused_cases():
    lengths, slots = (1, 699, 0, 3, 320, 1019), (5, 0, 7, 2, -1, 3)
    for fusion, channels, width in REAL_MODELS.values():
        own, shape = like_its_model(fusion, width), (1, channels, 2051)
        yield Conv((2, *shape[1:]), **own)
        for cuts in (IDS, {"lengths": lengths}):
            yield Conv(shape, **cuts, **own)
        for layout in MAIN_LAYOUTS:
            pool = {"state_layout": layout, "slots": slots, "index_dtype": torch.int64, **own}
            yield Prefill(shape, lengths=lengths, resumed=(1, 1, 0, 0, 1, 1), **pool)
            yield Update((6, channels), "cf", **pool)


@pytest.mark.large
@pytest.mark.parametrize("case", list(fused_cases()), ids=str)
def test_fusions_at_model_sizes(kernel, gpu, case):
    with kernel.routes.record(gpu) as launches:
        case.check(kernel, gpu)
    passes = 2 if isinstance(case, Conv) else 1  # The other launches are the replaced code's.
    assert sum(are_fused([launch]) for launch in launches) == passes


@pytest.mark.large
def test_a_large_batch_shifts_a_state_that_no_wide_access_serves(kernel, native, layout):
    case = Update((17, 4097, 5), layout, spare_columns=4, state_layout="cf")
    case.check(kernel, native.device)


@pytest.mark.large
def test_one_tensor_as_both_states_of_a_long_input(kernel, native, layout):
    memory = Memory(native.device)
    x, state = memory.randn((1, 4096, 4096), layout=layout), memory.randn((1, 4096, 3), layout="cl")
    weight, some = memory.randn((4096, 4)), slice(None, None, 195)
    want, _ = oracle.conv(exact(x[:, some]), exact(weight[some]), None, None, exact(state[:, some]))
    for trains in (False, True):
        weight.requires_grad_(trains)
        both = state.clone()
        out, _ = kernel.causal_conv1d_fn(x, weight, None, None, both, True, both)
        assert_close(out[:, some], want)
        assert_same(both, x[..., -3:])


@pytest.mark.gpu
@pytest.mark.parametrize("width", [31, 128])
def test_a_long_sum_of_positive_terms(kernel, width):
    """Tensor cores truncate as they add, which terms of both signs would hide."""
    x = torch.rand(8, 1024, 9216, dtype=torch.bfloat16, device="cuda")
    weight = torch.rand(1024, width, device="cuda", requires_grad=True)
    exact_weight = exact(weight[:4]).requires_grad_()
    kernel.causal_conv1d_fn(x, weight).backward(x)
    oracle.conv(exact(x[:, :4]), exact_weight)[0].backward(exact(x[:, :4]))
    assert_close(weight.grad[:4], exact_weight.grad)


@pytest.mark.parametrize("shape", [(1, 65_536, 4), (MANY, 2, 2)], ids=["channels", "rows"])
def test_many_channels_or_rows(kernel, target, not_interpreted, shape, layout):
    Conv(shape, layout, **CARRIED).check(kernel, target.device)


@pytest.mark.parametrize("tokens", [2, 13])
def test_many_sequences(kernel, memory, not_interpreted, layout, tokens):
    x, states = memory.randn((1, 2, tokens * MANY), layout=layout), memory.randn((MANY, 2, 3))
    weight = memory.randn((2, 4))
    cu_seqlens = memory.place(torch.arange(MANY + 1) * tokens, torch.int32)

    def as_rows(tensor):  # which spares the oracle a loop over the sequences
        return tensor.reshape(2, MANY, tokens).transpose(0, 1)

    leaves = [exact(tensor).requires_grad_() for tensor in (as_rows(x), weight, states)]
    want, want_states = oracle.conv(leaves[0], leaves[1], initial_states=leaves[2])
    pool = states.clone()
    prefilled = kernel.causal_conv1d_prefill(x, pool, weight, cu_seqlens=cu_seqlens)
    assert_close(as_rows(prefilled), want)
    assert_same(pool, want_states)
    assert_close(kernel.causal_conv1d_update(as_rows(x), pool.copy_(states), weight), want)
    assert_same(pool, want_states)
    assert_same(kernel.causal_conv1d_varlen_states(x[0].T, cu_seqlens, tokens), as_rows(x))

    inputs = [tensor.requires_grad_() for tensor in (x, weight, states)]
    out, final = kernel.causal_conv1d_fn(x, weight, None, None, states, True, cu_seqlens=cu_seqlens)
    assert_close(as_rows(out), want)
    assert_same(final, want_states)
    dx, *others = torch.autograd.grad(out, inputs, x.detach())
    assert_close((as_rows(dx), *others), oracle.gradients([want], leaves, [as_rows(exact(x))]))
