"""Second derivatives, repeatability, and what autograd may do with the results."""

from functools import partial

import pytest
import torch

from support import oracle
from support.calls import POOL_NAMES, flat_conv, leaves
from support.fusions import MODELS, SMALL, UNFUSED
from support.oracle import assert_close, assert_same, exact

each_model = pytest.mark.parametrize(
    ("fusion", "channels", "width"), [(UNFUSED, 8, 4), *MODELS], ids=str
)
pytestmark = pytest.mark.filterwarnings("ignore:causal_conv1d uses its slower")


@pytest.mark.parametrize(
    ("way", "fusion", "activation", "dilation", "cuts"),
    [
        ("eager", UNFUSED, None, 1, {}),
        ("eager", UNFUSED, "silu", 2, {"seq_idx": [[0, 0, 1, -1, 1, 1]]}),
        ("eager", UNFUSED, "relu", 1, {"seq_idx": [[0, 0, 0, 1, 1, 1]]}),
        ("eager", UNFUSED, "silu", 1, {"cu_seqlens": [0, 1, 1, 5]}),
        *((way, each, each.activation, 1, {}) for way in ("eager", "served") for each in SMALL),
    ],
    ids=str,
    indirect=["way"],
)
@pytest.mark.no_launch
def test_gradcheck_to_second_order(kernel, target, memory, way, fusion, activation, dilation, cuts):
    channels = 2 if fusion == UNFUSED else 8
    sequences = len(cuts["cu_seqlens"]) - 1 if "cu_seqlens" in cuts else 1
    inputs = leaves(memory, (1, channels, 6), torch.float64, "cl", 3, dilation, sequences, fusion)
    cuts = {name: memory.place(indices, torch.int64) for name, indices in cuts.items()}
    conv = flat_conv(kernel, fusion, activation=activation, dilation=dilation, **cuts)
    # A whole Jacobian takes thousands of launches.
    fast_mode = target != ("cpu", "native") or channels > 2
    options = {"fast_mode": fast_mode, "check_batched_grad": True}
    assert torch.autograd.gradcheck(conv, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(conv, inputs, **options)


def test_double_backward(kernel, memory):
    def penalty_gradients(conv, *inputs):
        out, final = conv(*inputs[:3], initial_states=inputs[3], activation="silu")
        loss = out.square().sum() + final.square().sum()
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)

    conv = partial(kernel.causal_conv1d_fn, return_final_states=True)
    inputs = leaves(memory, (2, 8, 20), torch.float32)
    wanted = penalty_gradients(oracle.conv, *(exact(each).requires_grad_() for each in inputs))
    assert_close(penalty_gradients(conv, *inputs), wanted)


@pytest.mark.large
@pytest.mark.parametrize(
    ("width", "dilation", "ragged"),
    [(4, 1, False), (4, 1, True), (7, 1, False), (7, 2, False), (12, 1, False)],
)
def test_gradients_are_the_same_in_every_run(kernel, memory, layout, width, dilation, ragged):
    shape = (1, 32, 8192) if ragged else (8, 32, 1024)
    inputs = leaves(memory, shape, torch.float32, layout, width, dilation, sequences=8)
    cu_seqlens = memory.place(torch.arange(9) ** 2 * 127, torch.int32) if ragged else None
    options = {"activation": "silu", "cu_seqlens": cu_seqlens, "dilation": dilation}
    dout = memory.randn(shape, torch.float32, layout)

    def gradients():
        out = kernel.causal_conv1d_fn(*inputs[:3], initial_states=inputs[3], **options)
        return torch.autograd.grad(out, inputs, dout)

    first = gradients()
    for _ in range(4):
        assert_same(gradients(), first)


@each_model
def test_results_may_be_changed_in_place(kernel, memory, way, fusion, channels, width):
    inputs = leaves(memory, (2, channels, 20), torch.bfloat16, width=width, fusion=fusion)

    def gradients(double):
        results = [double(result) for result in flat_conv(kernel, fusion)(*inputs)]
        return torch.autograd.grad(results, inputs, [each.detach() for each in results])

    assert_same(gradients(lambda out: out.mul_(2)), gradients(lambda out: out * 2))


@pytest.mark.parametrize("way", ["op", "served"], indirect=True)
@each_model
def test_a_call_saves_only_its_inputs(kernel, memory, way, fusion, channels, width):
    saved = []
    inputs = leaves(memory, (1, channels, 6), torch.bfloat16, width=width, fusion=fusion)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        flat_conv(kernel, fusion)(*inputs)
    assert [each.data_ptr() for each in saved] == [each.data_ptr() for each in inputs]


def test_a_nan_in_an_unused_output_reaches_no_gradient(kernel, memory, way, fusion):
    x, weight, *others = leaves(memory, (1, 8, 6), torch.bfloat16, fusion=fusion)
    x.detach()[..., 0] = torch.nan
    final = flat_conv(kernel, fusion)(x, weight, *others)[-1]
    dx, dweight = torch.autograd.grad(final.sum(), (x, weight))
    assert dx[..., 1:].isfinite().all()
    assert dx[..., -1].any()
    assert not dweight.any()


@pytest.mark.parametrize("only", range(4), ids=["x", "weight", "bias", "initial_states"])
@pytest.mark.parametrize("result", [0, 1], ids=["out", "final_states"])
def test_one_input_and_one_result(kernel, memory, result, only):
    inputs = [each.detach() for each in leaves(memory, (2, 8, 2), torch.float32)]
    wanted = [exact(each) for each in inputs]
    leaf, exact_leaf = inputs[only].requires_grad_(), wanted[only].requires_grad_()
    got = kernel.causal_conv1d_fn(*inputs[:3], None, inputs[3], True, activation="silu")[result]
    want = oracle.conv(*wanted[:3], None, wanted[3], "silu")[result]
    assert_close(oracle.gradients([got], [leaf], [2]), oracle.gradients([want], [exact_leaf], [2]))


@pytest.mark.parametrize("name", POOL_NAMES)
def test_a_pool_stays_out_of_the_graph_and_its_version_advances(valid, way, fusion, name):
    def run(learned, pad_slot_id):
        call = valid(name, fusion)
        states = [call[key] for key in ("conv_state", "windows") if key in call]
        version = states[0]._version
        if learned:
            call[learned].requires_grad_()
        outs = fusion.outputs(call(pad_slot_id=pad_slot_id))
        assert states[0]._version > version
        assert not any(each.requires_grad for each in states)
        return *states, *outs

    for learned, pad_slot_id in (("x", None), ("weight", None), ("weight", 1)):
        results = run(learned, pad_slot_id)
        assert_same(results, run(None, pad_slot_id))
        with pytest.raises(RuntimeError, match="causal_conv1d_fn"):
            results[-1].sum().backward()


def test_a_dout_of_zeros_that_has_no_memory(kernel, memory):
    x, weight = memory.randn((2, 8, 9)).requires_grad_(), memory.randn((8, 4))
    kernel.causal_conv1d_fn(x, weight).sgn().sum().backward()  # which makes such a gradient
    assert not x.grad.any()


def test_autograd_notices_that_final_states_out_was_written(kernel, memory):
    x, weight, states = (memory.randn(shape) for shape in ((1, 8, 5), (8, 4), (1, 8, 3)))
    kept = states * memory.randn((1, 8, 3)).requires_grad_()
    kernel.causal_conv1d_fn(x, weight, return_final_states=True, final_states_out=states)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        kept.sum().backward()
