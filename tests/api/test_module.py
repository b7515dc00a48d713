"""`CausalConv1d`. tests/integration has it with FSDP2, ONNX and fla."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import oracle
from support.graphs import compiled_if
from support.oracle import assert_close, exact

CHANNELS = 8


@pytest.fixture(params=["unfused", "Gated", "Residual", "Split"])
def fuse(request, kernel):
    if request.param == "Split":
        return kernel.Split((2, 6))
    return None if request.param == "unfused" else getattr(kernel, request.param)()


def tokens_for(module, *sizes, dtype=torch.float32):
    channels = CHANNELS * (3 if type(module.fuse).__name__ == "Gated" else 1)
    return torch.randn(*sizes, channels, device=module.weight.device, dtype=dtype)


def joined(out):
    return torch.cat(out, -1) if isinstance(out, tuple) else out


@pytest.mark.parametrize("bias", [False, True])
def test_parameters_are_those_of_a_depthwise_conv1d(kernel, bias):
    torch.manual_seed(0)
    conv1d = nn.Conv1d(CHANNELS, CHANNELS, 3, groups=CHANNELS, bias=bias, padding=4, dilation=2)
    torch.manual_seed(0)
    module = kernel.CausalConv1d(CHANNELS, 3, bias=bias, dilation=2)
    torch.testing.assert_close(module.state_dict(), conv1d.state_dict(), rtol=0, atol=0)

    conv1d.reset_parameters()
    module.load_state_dict(conv1d.state_dict())
    x = tokens_for(module, 2, 9)
    assert_close(module(x), conv1d.double()(x.double().mT)[..., :9].mT)


def test_it_is_the_function_on_tokens(kernel, device, fuse):
    module = kernel.CausalConv1d(CHANNELS, activation="silu", fuse=fuse, device=device)
    x, weight = tokens_for(module, 1, 5), module.weight.squeeze(1)
    seq_idx = torch.tensor([[0, 0, 1, 1, 1]], device=device)
    out = kernel.causal_conv1d_fn(x.mT, weight, module.bias, seq_idx, activation="silu", fuse=fuse)
    want = [part.mT for part in (out if isinstance(out, tuple) else [out])]
    for got, shape in [
        (module(x, seq_idx=seq_idx), (1, 5, -1)),
        (module(x[0], seq_idx=seq_idx[0]), (5, -1)),
        (module(x[0], cu_seqlens=torch.tensor([0, 2, 5], device=device)), (5, -1)),
    ]:
        for part, wanted in zip(got if isinstance(out, tuple) else [got], want, strict=True):
            assert torch.equal(part, wanted.view(shape)) and part.is_contiguous()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kernel_size", "dilation"), [(4, 1), (3, 2), (1, 1)])
def test_streaming_is_exact(kernel, native, fuse, mode, dtype, kernel_size, dilation):
    options = {"activation": "silu", "dilation": dilation, "fuse": fuse, "dtype": dtype}
    module = kernel.CausalConv1d(CHANNELS, kernel_size, **options, device=native.device)
    x, state = tokens_for(module, 2, 20, dtype=dtype), module.new_state(2)
    with mode():
        chunks = [joined(module(chunk, state)) for chunk in x.split([1, 2, 9, 0, 1, 1, 6], 1)]
    assert torch.equal(torch.cat(chunks, 1), joined(module(x)))


def test_each_packed_sequence_has_a_state(kernel, device):
    module = kernel.CausalConv1d(CHANNELS, device=device)
    x, state = tokens_for(module, 2, 6), module.new_state(2)
    offsets = torch.tensor([0, 5, 7], device=device)
    first = module(torch.cat([x[0, :5], x[1, :2]]), state, cu_seqlens=offsets)
    offsets = torch.tensor([0, 1, 5], device=device)
    second = module(torch.cat([x[0, 5:], x[1, 2:]]), state, cu_seqlens=offsets)
    got = torch.cat([first[:5], second[:1], first[5:], second[1:]])
    assert_close(got, module(x).flatten(0, 1))
    assert torch.equal(state, x[:, -3:].mT)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_output_has_gradients_and_the_state_has_none(kernel, device, compiled):
    module = kernel.CausalConv1d(CHANNELS, activation="silu", device=device)
    run, state = compiled_if(compiled, module), module.new_state(2)
    for length in (5, 5, 1):
        x, before = tokens_for(module, 2, length).requires_grad_(), exact(state).clone()
        out = run(x, state)
        assert not state.requires_grad

        leaves = x, module.weight, module.bias
        x64, weight, bias = (exact(leaf).requires_grad_() for leaf in leaves)
        want, after = oracle.conv(x64.mT, weight[:, 0], bias, None, before, "silu")
        assert torch.equal(exact(state), after)
        wanted = want.mT, *torch.autograd.grad(want.sum(), (x64, weight, bias))
        assert_close((out, *torch.autograd.grad(out.sum(), leaves)), wanted)


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_learned_state_is_refused(kernel, fuse, mode, length):
    module = kernel.CausalConv1d(CHANNELS, fuse=fuse)
    state = nn.Parameter(module.new_state(2))
    with mode(), pytest.raises(kernel.ArgumentError, match=r"state must not.*causal_conv1d_fn"):
        module(tokens_for(module, 2, length), state)
    assert not state.any()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_treats_the_state_as_reverse_mode_does(kernel, mode):
    module, x = kernel.CausalConv1d(CHANNELS), torch.randn(1, 5, CHANNELS)

    def in_chunks(x):
        state = torch.zeros(1, CHANNELS, 3)
        return torch.cat([module(chunk, state) for chunk in x.split([3, 1, 1], 1)], 1)

    want = torch.autograd.functional.jacobian(in_chunks, x)
    with mode():
        assert_close(torch.func.jacfwd(in_chunks)(x), want)
        state = module.new_state(1)
        with pytest.raises(kernel.ArgumentError, match=r"state must not .* have a tangent"):
            torch.func.jvp(lambda state: module(x, state.clone()), (state,), (state + 1,))


@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_may_advance_only_its_own_state(kernel, device, fuse, use_reentrant, length):
    module = kernel.CausalConv1d(CHANNELS, fuse=fuse, device=device)
    x, state = tokens_for(module, 2, length).requires_grad_(), module.new_state(2).normal_()

    def two_chunks(x):
        own = state.clone()
        module(x, own)
        return module(x, own)

    def backward(step):
        checkpoint(lambda x: joined(step(x)).sin(), x, use_reentrant=use_reentrant).sum().backward()

    (want,) = torch.autograd.grad(joined(two_chunks(x)).sin().sum(), module.weight)
    backward(two_chunks)
    assert torch.equal(module.weight.grad, want)
    for run in [module] if fuse else [module, compiled_if(True, module)]:
        with pytest.raises(kernel.ArgumentError, match="that a checkpoint now needs"):
            backward(partial(run, state=state))


def test_under_autocast_the_output_follows_x(kernel, device):
    module = kernel.CausalConv1d(CHANNELS, device=device)
    projection, state = nn.Linear(CHANNELS, CHANNELS, device=device), module.new_state(2)
    with torch.autocast(device, torch.bfloat16):
        x = projection(tokens_for(module, 2, 6))
        out = torch.cat([module(chunk, state) for chunk in x.split([4, 1, 1], 1)], 1)
    assert out.dtype == torch.bfloat16 and torch.equal(out, module(x))
    out.sum().backward()
    assert module.weight.grad.dtype == projection.weight.grad.dtype == torch.float32


def test_on_the_meta_device(kernel, fuse):
    module = kernel.CausalConv1d(CHANNELS, fuse=fuse, device="meta")
    for length, mode in [(5, torch.enable_grad), (5, torch.no_grad), (1, torch.no_grad)]:
        with mode():
            out = joined(module(tokens_for(module, 2, length), module.new_state(2)))
        assert out.is_meta and out.shape == (2, length, CHANNELS)
    real = copy.deepcopy(module).to_empty(device="cpu")
    real.reset_parameters()
    assert all(0 < parameter.abs().max() <= 0.5 for parameter in real.parameters())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"channels": 0}, ValueError, "channels must be at least 1, got 0"),
        ({"kernel_size": 257}, ValueError, "kernel_size must be 1 to 256, got 257"),
        ({"kernel_size": (4,)}, TypeError, "kernel_size must be an integer, got tuple"),
        ({"dilation": 342}, ValueError, "dilation must be 1 to 341, got 342"),
        ({"activation": "gelu"}, NotImplementedError, "activation must be one of"),
        ({"fuse": "gated"}, TypeError, "fuse must be Gated"),
    ],
)
def test_bad_options(kernel, options, error, message):
    with pytest.raises(error, match=message):
        kernel.CausalConv1d(**{"channels": CHANNELS} | options)


def test_a_fusion_that_does_not_suit_the_module(kernel):
    with pytest.raises(ValueError, match=r"fuse must add up to the 8 channels, got \(2, 2\)"):
        kernel.CausalConv1d(CHANNELS, fuse=kernel.Split((2, 2)))
    foreign = type("Gated", (), {"__module__": "another_copy._fusions"})
    with pytest.raises(TypeError, match=r"same pip package or hub kernel.* of another_copy"):
        kernel.CausalConv1d(CHANNELS, fuse=foreign())


def test_the_batch_of_a_new_state(kernel):
    module = kernel.CausalConv1d(CHANNELS)
    assert module.new_state(0).shape == (0, CHANNELS, 3)
    with pytest.raises(ValueError, match="batch must be at least 0, got -1"):
        module.new_state(-1)
    with pytest.raises(TypeError, match="batch must be an integer, got float"):
        module.new_state(2.0)

    compiled = compiled_if(True, lambda x: module.new_state(x.shape[0]), dynamic=True)
    compiled(torch.empty(2))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(torch.empty(5)).shape == (5, CHANNELS, 3)


@pytest.mark.parametrize(
    ("x", "state", "message"),
    [
        (torch.ones(2, 8, 5), torch.zeros(2, 8, 3), r"x must have shape \(batch, length, 8\)"),
        (torch.ones(2, 1, 8), torch.zeros(3, 8, 3), r"state must have shape \(2, 8, 3\)"),
        (torch.ones(2, 8), torch.zeros(2, 8, 3), r"state has 2: .* pass x\[:, None\]"),
        (torch.ones(2, 1, 8), torch.zeros(2, 8, 3).half(), "state must hold the torch.float32"),
    ],
)
def test_bad_input_leaves_the_state_alone(kernel, x, state, message):
    with torch.no_grad(), pytest.raises(ValueError, match=message):
        kernel.CausalConv1d(CHANNELS)(x, state)
    assert not state.any()
