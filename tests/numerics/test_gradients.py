"""Second derivatives, repeatability, and what autograd may do with the results."""

import pytest
import torch

from support import oracle
from support.memory import Memory
from support.oracle import assert_close, assert_same, exact
from support.table import MAIN_LAYOUTS


def leaves(memory, shape, dtype, layout="cl", width=4, dilation=1, sequences=None):
    """x, weight, bias and initial_states."""
    rows, channels, _ = shape
    states = sequences or rows, channels, (width - 1) * dilation
    shapes = shape, (channels, width), (channels,), states
    return [memory.randn(shape, dtype, layout).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    ("activation", "dilation", "cut_by", "indices"),
    [
        (None, 1, "seq_idx", None),
        ("silu", 2, "seq_idx", [[0, 0, 1, -1, 1, 1]]),
        ("relu", 1, "seq_idx", [[0, 0, 0, 1, 1, 1]]),
        ("silu", 1, "cu_seqlens", [0, 1, 1, 5]),
    ],
    ids=["plain", "dilated", "relu", "ragged"],
)
def test_gradcheck_and_gradgradcheck(kernel, device, activation, dilation, cut_by, indices):
    memory = Memory(device)
    sequences = len(indices) - 1 if cut_by == "cu_seqlens" else 1
    inputs = leaves(memory, (1, 2, 6), torch.float64, "cl", 3, dilation, sequences)
    options = {"activation": activation, "dilation": dilation, "return_final_states": True}
    options[cut_by] = indices and memory.place(indices, torch.int64)

    def conv(x, weight, bias, states):
        return kernel.causal_conv1d_fn(x, weight, bias, initial_states=states, **options)

    fast_mode = device != "cpu"  # A whole Jacobian takes thousands of launches.
    assert torch.autograd.gradcheck(conv, inputs, fast_mode=fast_mode, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(conv, inputs, fast_mode=fast_mode)


def test_double_backward(kernel, target):
    def penalty_gradients(conv, x, weight, bias, states):
        out, final = conv(x, weight, bias, None, states, activation="silu")
        first = torch.autograd.grad(
            out.square().sum() + final.square().sum(), (x, weight, bias, states), create_graph=True
        )
        return torch.autograd.grad(sum(g.square().sum() for g in first), (x, weight, bias, states))

    def conv(*arguments, **options):
        return kernel.causal_conv1d_fn(*arguments, return_final_states=True, **options)

    inputs = leaves(Memory(target.device), (2, 8, 20), torch.float32)
    wanted = penalty_gradients(oracle.conv, *(exact(each).requires_grad_() for each in inputs))
    for got, want in zip(penalty_gradients(conv, *inputs), wanted):
        assert_close(got, want)


@pytest.mark.large
@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
@pytest.mark.parametrize(
    ("width", "dilation", "ragged"),
    [(4, 1, False), (4, 1, True), (7, 1, False), (7, 2, False), (12, 1, False)],
)
def test_gradients_are_the_same_in_every_run(kernel, target, layout, width, dilation, ragged):
    memory = Memory(target.device)
    shape = (1, 32, 8192) if ragged else (8, 32, 1024)
    inputs = leaves(memory, shape, torch.float32, layout, width, dilation, sequences=8)
    cu_seqlens = memory.place(torch.arange(9) ** 2 * 127, torch.int32) if ragged else None
    dout = memory.randn(shape, torch.float32, layout)

    def gradients():
        out = kernel.causal_conv1d_fn(
            *inputs[:3],
            None,
            inputs[3],
            activation="silu",
            cu_seqlens=cu_seqlens,
            dilation=dilation,
        )
        return torch.autograd.grad(out, inputs, dout)

    first = gradients()
    for _ in range(4):
        for got, want in zip(gradients(), first):
            assert_same(got, want)


def test_results_may_be_changed_in_place(kernel, target):
    inputs = leaves(Memory(target.device), (2, 8, 20), torch.float32)
    wanted = [exact(each).requires_grad_() for each in inputs]
    for out, final in (
        kernel.causal_conv1d_fn(*inputs[:3], None, inputs[3], True, activation="silu"),
        oracle.conv(*wanted[:3], None, wanted[3], "silu"),
    ):
        (out.mul_(2).sum() + final.mul_(3).sum()).backward()
    for got, want in zip(inputs, wanted):
        assert_close(got.grad, want.grad)


@pytest.mark.parametrize("only", range(4), ids=["x", "weight", "bias", "initial_states"])
@pytest.mark.parametrize("result", [0, 1], ids=["out", "final_states"])
def test_one_input_and_one_result(kernel, target, result, only):
    inputs = [each.detach() for each in leaves(Memory(target.device), (2, 8, 2), torch.float32)]
    wanted = [exact(each) for each in inputs]
    leaf, exact_leaf = inputs[only].requires_grad_(), wanted[only].requires_grad_()
    got = kernel.causal_conv1d_fn(*inputs[:3], None, inputs[3], True, activation="silu")[result]
    want = oracle.conv(*wanted[:3], None, wanted[3], "silu")[result]
    assert_close(
        *oracle.gradients([got], [leaf], [2]), *oracle.gradients([want], [exact_leaf], [2])
    )


@pytest.mark.parametrize("function", ["update", "prefill"])
@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_pool_stays_out_of_the_graph_and_its_version_advances(
    kernel, target, function, needs_gradient
):
    memory = Memory(target.device)
    x, pool, weight = (memory.randn(shape) for shape in ((1, 8, 2), (1, 8, 3), (8, 4)))
    offsets = {"cu_seqlens": memory.place([0, 2], torch.int32)} if function == "prefill" else {}
    want, version = oracle.update(*map(exact, (x, pool, weight))), pool._version
    call = getattr(kernel, f"causal_conv1d_{function}")
    out = call(x, pool, weight.requires_grad_(needs_gradient), **offsets)
    assert_close(out, want[0])
    assert_same(pool, want[1])
    assert pool._version > version
    assert not pool.requires_grad
    if needs_gradient:
        with pytest.raises(RuntimeError, match="causal_conv1d_fn"):
            out.sum().backward()


def test_a_dout_of_zeros_that_has_no_memory(kernel, target):
    memory = Memory(target.device)
    x, weight = memory.randn((2, 8, 9)).requires_grad_(), memory.randn((8, 4))
    kernel.causal_conv1d_fn(x, weight).sgn().sum().backward()  # which makes such a gradient
    assert not x.grad.any()


def test_autograd_notices_that_final_states_out_was_written(kernel, target):
    memory = Memory(target.device)
    x, weight, states = (memory.randn(shape) for shape in ((1, 8, 5), (8, 4), (1, 8, 3)))
    product = states * memory.randn((1, 8, 3)).requires_grad_()
    kernel.causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=states)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
