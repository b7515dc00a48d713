"""Model sizes, offsets past 32 bits, and more rows or channels than one axis of a grid holds."""

import mmap
from functools import partial

import pytest
import torch
from filelock import FileLock

from support import oracle
from support.cases import Conv, Update, beside_the_oracle, for_oracle
from support.fused_cases import assert_replaces, on_fused_kernels, replaced
from support.fusions import REAL_MODELS, Split
from support.memory import Memory
from support.oracle import assert_as_close, assert_close, assert_same, exact
from support.table import MAIN_LAYOUTS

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
def test_strides_past_32_bits(kernel, target, alone, shape, strides):
    memory = Memory(target.device)
    x, dx = spread_out(memory, shape, strides), spread_out(memory, shape, strides)
    check_channels(kernel, x, slice(None), dx)


@pytest.mark.parametrize("strides", [(2**32, 160, 1), (160, 2**29, 1)], ids=["rows", "channels"])
def test_a_long_history_with_strides_past_32_bits(kernel, target, alone, strides):
    memory = Memory(target.device)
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
def test_many_tokens_at_a_wide_pitch(kernel, target, alone):
    memory = Memory(target.device)
    x = spread_out(memory, (1, 8, 116_600), (0, 1, 36_864))
    check_channels(kernel, x, slice(None))
    cu_seqlens = memory.place([0, 5, 116_600], torch.int32)
    states = kernel.causal_conv1d_varlen_states(x[0].T, cu_seqlens, 3)
    assert_same(states[1], x[0, :, -3:])


@pytest.mark.parametrize("function", ["update", "prefill"])
def test_a_slot_past_32_bits(kernel, target, alone, function):
    memory = Memory(target.device)
    arguments = {
        "x": memory.randn((1, 8, 1)),
        "conv_state": spread_out(memory, (4097, 8, 3), (2**20, 3, 1)),
        "weight": memory.randn((8, 4)),
        "conv_state_indices": memory.place([4096], torch.int32),
    }
    if function == "prefill":
        arguments["cu_seqlens"] = memory.place([0, 1], torch.int32)
    want_out, want_pool = getattr(oracle, function)(**for_oracle(arguments))
    assert_close(getattr(kernel, f"causal_conv1d_{function}")(**arguments), want_out)
    assert_same(arguments["conv_state"], want_pool)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_an_output_past_32_bits(kernel, alone, layout):
    if kernel.backend_for("cuda") == "pytorch":
        pytest.skip("the PyTorch path would need several copies of x")
    need_gpu_memory(20)
    channels, length = 2**14, 2**18 + 64
    x = torch.randn(channels * length, dtype=torch.bfloat16, device="cuda")
    x = x.view(1, channels, length) if layout == "cf" else x.view(1, length, channels).mT
    check_channels(kernel, x, [0, channels - 1])


@pytest.mark.gpu
@pytest.mark.large
def test_a_launch_plan_whose_threads_would_count_past_32_bits(kernel, alone):
    if kernel.backend_for("cuda") not in ("cuda", "rocm"):
        pytest.skip("this build has no native library for cuda")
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


@pytest.mark.large
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "width", "dilation", "offset", "cut_by"),
    [
        (torch.bfloat16, 4, 1, 0, "rows"),
        (torch.bfloat16, 4, 1, 2, "seq_idx"),
        (torch.bfloat16, 7, 1, 0, "cu_seqlens"),
        (torch.bfloat16, 3, 1, 2, "rows"),
        (torch.bfloat16, 7, 1, 0, "rows"),
        (torch.bfloat16, 7, 2, 0, "rows"),
        (torch.bfloat16, 8, 40, 1, "cu_seqlens"),
        (torch.float16, 4, 3, 0, "rows"),
        (torch.float16, 4, 3, 0, "seq_idx"),
        (torch.float16, 3, 1, 1, "cu_seqlens"),
        (torch.float32, 4, 1, 0, "rows"),
        (torch.float32, 4, 1, 0, "cu_seqlens"),
        (torch.float32, 8, 1, 0, "seq_idx"),
        (torch.float32, 16, 1, 0, "rows"),
    ],
    ids=str,
)
def test_model_sizes(kernel, native, layout, dtype, width, dilation, offset, cut_by):
    """A launch plan gives each thread a long stretch only when the input fills the device."""
    memory, generator = Memory(native.device), torch.Generator(native.device).manual_seed(0)
    rows, length = (1, 16_003) if cut_by == "cu_seqlens" else (4, 4_001)
    channels = 72 if native.device == "cpu" else 4_104
    some = [0, 1, channels // 2 + 2, channels // 2 + 3, channels - 1]

    def randn(*shape):
        return torch.randn(shape, generator=generator, dtype=dtype, device=native.device)

    def like_x():
        if layout == "cl":
            return randn(rows, length, channels + 8)[..., offset : offset + channels].mT
        return randn(rows, channels, length + 3 * offset)[..., offset : offset + length]

    offsets = torch.tensor([0, 1, 700, 700, 703, 2_048, length - 9])
    ids = torch.bucketize(torch.arange(length), offsets, right=True).expand(rows, -1)
    arguments = {"activation": "silu", "dilation": dilation}
    if cut_by != "rows":
        arguments[cut_by] = memory.place(ids if cut_by == "seq_idx" else offsets, torch.int32)
    states = randn(6 if cut_by == "cu_seqlens" else rows, channels, (width - 1) * dilation)
    if layout == "cl":
        states = states.mT.contiguous().mT
    arguments |= {"x": like_x(), "weight": randn(channels, width), "initial_states": states}
    upstream = like_x(), torch.empty_like(states).copy_(randn(*states.shape))
    assert_close(*beside_the_oracle(kernel.causal_conv1d_fn, arguments, upstream, some))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "layout", "option"),
    [
        ((8, 4104, 2051), "cl", None),
        ((8, 4100, 2051), "cl", None),
        ((4, 8192, 2051), "cl", "seq_idx"),
        ((1, 8192, 8203), "cl", "cu_seqlens"),
        ((1, 4104, 1501), "cl", "cu_seqlens"),
        *(
            ((515, 4104, length), layout, option)
            for length, layout in [(1, "cl"), (6, "cl"), (13, "cl"), (2, "cf"), (25, "cf")]
            for option in (None, "initial_states")
        ),
    ],
    ids=str,
)
def test_many_waves_of_blocks(kernel, shape, layout, option, dtype):
    """The blocks of such a plan take unequal shares, or several turns."""
    generator = torch.Generator("cuda").manual_seed(0)
    rows, channels, length = shape
    some = [0, 127, 128, channels // 2 + 3, channels - 1]

    def randn(*shape):
        values = torch.randn(shape, generator=generator, dtype=dtype, device="cuda")
        return values.mT.contiguous().mT if layout == "cl" and len(shape) == 3 else values

    arguments = {"x": randn(*shape), "weight": randn(channels, 4), "activation": "silu"}
    if option == "initial_states":
        arguments[option] = randn(rows, channels, 3)
    if option == "seq_idx":
        arguments[option] = (torch.arange(length, device="cuda") // 333).int().repeat(rows, 1)
    if option == "cu_seqlens":
        arguments[option] = torch.arange(0, length, 333, device="cuda")
    assert_close(*beside_the_oracle(kernel.causal_conv1d_fn, arguments, [randn(*shape)], some))


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize(("fusion", "channels", "width"), REAL_MODELS.values(), ids=REAL_MODELS)
class TestFusionsAtModelSizes:
    """Each is compared with the code that it replaces."""

    LENGTH, OFFSETS = 2051, (0, 1, 700, 700, 703, 1023, 2042)

    @pytest.fixture
    def randn(self, native):
        if native.device == "cpu":
            pytest.skip("only a GPU has fused kernels")
        generator = torch.Generator(native.device).manual_seed(0)
        return partial(torch.randn, generator=generator, dtype=torch.bfloat16, device=native.device)

    @pytest.mark.parametrize("cut_by", ["batch", "seq_idx", "cu_seqlens"])
    def test_training(self, kernel, native, randn, fusion, channels, width, cut_by):
        batch = 2 if cut_by == "batch" else 1
        x, weight = randn(batch, self.LENGTH, fusion.streams * channels).mT, randn(channels, width)
        leaves = [tensor.requires_grad_() for tensor in (x, weight / 2, randn(channels))]
        offsets, tokens = torch.tensor(self.OFFSETS), torch.arange(self.LENGTH)
        ids = torch.bucketize(tokens, offsets, right=True)[None]
        options = {"activation": fusion.activation}
        if cut_by != "batch":
            options[cut_by] = (ids if cut_by == "seq_idx" else offsets).to(x.device, torch.int32)

        with on_fused_kernels(kernel, native):
            result = kernel.causal_conv1d_fn(*leaves, **options, fuse=fusion.of(kernel))
            outs = fusion.outputs(result)
            douts = [randn(out.mT.shape).mT for out in outs]
            gradients = torch.autograd.grad(outs, leaves, douts)

        def written_out(dtype):
            x, weight, bias = copies = [each.detach().to(dtype).requires_grad_() for each in leaves]
            outs = replaced(fusion, kernel.causal_conv1d_fn, x, weight=weight, bias=bias, **options)
            return outs, torch.autograd.grad(outs, copies, [dout.to(dtype) for dout in douts])

        (wanted, peers), (_, ideals) = written_out(x.dtype), written_out(torch.float32)
        assert_replaces(fusion, outs, wanted, x)
        for got, peer, ideal in zip(gradients, peers, ideals, strict=True):
            assert_as_close(got, peer, ideal)

    @pytest.mark.parametrize("pool_layout", MAIN_LAYOUTS)
    def test_prefill_and_decode(self, kernel, native, randn, fusion, channels, width, pool_layout):
        x = randn(1, self.LENGTH, fusion.streams * channels).mT
        pool = randn(8, width - 1, channels).mT
        pool = pool.contiguous() if pool_layout == "cf" else pool
        want_pool, indices = pool.clone(), partial(torch.tensor, device=x.device)
        options = {"weight": randn(channels, width), "activation": fusion.activation}
        options["conv_state_indices"] = indices([5, 0, 7, 2, -1, 3])
        prefill = partial(
            kernel.causal_conv1d_prefill,
            cu_seqlens=indices(self.OFFSETS),
            has_initial_state=indices([1, 1, 0, 0, 1, 1]),
        )
        for function, tokens in ((prefill, x), (kernel.causal_conv1d_update, x[0].T[:6])):
            with on_fused_kernels(kernel, native):
                result = function(tokens, pool, **options, fuse=fusion.of(kernel))
            wanted = replaced(fusion, function, tokens, conv_state=want_pool, **options)
            assert_replaces(fusion, fusion.outputs(result), wanted, tokens)
            assert_same(pool, want_pool)


@pytest.mark.large
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_a_large_batch_shifts_a_state_that_no_wide_access_serves(kernel, native, layout):
    case = Update((17, 4097, 5), layout, spare_columns=4, state_layout="cf")
    case.check(kernel, native.device)


@pytest.mark.large
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_one_tensor_as_both_states_of_a_long_input(kernel, native, layout):
    memory = Memory(native.device)
    x, state = memory.randn((1, 4096, 4096), layout=layout), memory.randn((1, 4096, 3), layout="cl")
    weight, some = memory.randn((4096, 4)).requires_grad_(), slice(None, None, 195)
    exact_weight = exact(weight[some]).requires_grad_()
    want, _ = oracle.conv(exact(x[:, some]), exact_weight, None, None, exact(state[:, some]))
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            both = state.clone()
            out, _ = kernel.causal_conv1d_fn(x, weight, None, None, both, True, both)
        assert_close(out[:, some], want)
        assert_same(both, x[..., -3:])
    out.backward(x)
    want.backward(exact(x[:, some]))
    assert_close(weight.grad[some], exact_weight.grad)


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


@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
@pytest.mark.parametrize("shape", [(1, 65_536, 4), (MANY, 2, 2)], ids=["channels", "rows"])
def test_many_channels_or_rows(kernel, target, not_interpreted, shape, layout):
    Conv(shape, layout, initial=True, final="new").check(kernel, target.device)


@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
@pytest.mark.parametrize("tokens", [2, 13])
def test_many_sequences(kernel, target, not_interpreted, layout, tokens):
    memory = Memory(target.device)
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
