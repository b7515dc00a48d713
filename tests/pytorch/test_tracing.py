"""Sizes that a compiler cannot see, integers that are not `int`, and counting operations."""

import numpy as np
import pytest
import torch
from torch._dynamo.decorators import mark_unbacked
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from support.calls import NAMES, POOL_NAMES, leaves, valid_call
from support.graphs import compiled
from support.memory import Memory
from support.oracle import assert_as_close, assert_close

pytestmark = pytest.mark.usefixtures("fresh_compiler")


# The call, and the axes that are unbacked in it.
UNBACKED = [
    ("fn", {"x": [2], "seq_idx": [1]}),
    ("fn", {"x": [0, 2]}),
    ("fn", {"x": [0], "seq_idx": [0], "initial_states": [0], "final_states_out": [0]}),
    ("fn", {"x": [1], "weight": [0, 1], "bias": [0]}),
    ("ragged", {"x": [2], "cu_seqlens": [0]}),
    ("backward", {"x": [0, 2], "dout": [0, 2]}),
    ("update", {"x": [0]}),
    ("update", {"x": [0, 2], "conv_state": [0, 2], "cache_seqlens": [0]}),
    ("prefill", {"x": [2], "cu_seqlens": [0], "conv_state": [0], "conv_state_indices": [0]}),
    ("draft", {"x": [0, 2], "conv_state": [0, 2], "parents": [0, 1], "windows": [0, 1]}),
    ("varlen_states", {"x": [0], "cu_seqlens": [0]}),
]


@pytest.mark.parametrize("minimal", [False, True], ids=["all", "minimal"])
@pytest.mark.parametrize(("name", "axes"), UNBACKED, ids=str)
def test_unbacked_sizes(kernel, device, name, axes, minimal):
    def run(wrap):
        call = valid_call(kernel, Memory(device), name)
        if minimal:
            optional = {"initial_states", "final_states_out", "conv_state_indices", "dx"}
            call |= dict.fromkeys(optional & call.keys() - axes.keys())
        learned = [call["weight"].requires_grad_()] if name in ("fn", "ragged") else []
        for argument, indices in axes.items():
            mark_unbacked(call[argument], indices)
        results = wrap(call.function)(**call)
        gradients = [torch.autograd.grad(results[0].sum(), each) for each in learned]
        return results, gradients, call.get("conv_state", ())

    assert_close(run(compiled), run(lambda function: function))


@pytest.mark.parametrize("name", ["varlen_states", "ref", "update_ref"])
def test_unbacked_sizes_in_plain_pytorch(kernel, device, name):
    def run(wrap):
        memory, interface = Memory(device), kernel.causal_conv1d_interface
        x, weight = memory.values(3, 4, 5).to(device), memory.values(4, 3).to(device)
        ids = torch.tensor([[0, 0, 1, 1, -1]] * 3, device=device)
        # causal_conv1d_varlen_states is plain PyTorch when it needs a gradient.
        states = x[0].clone().requires_grad_(), torch.tensor([0, 1, 4], device=device), 2
        ref, update_ref = interface.causal_conv1d_ref, interface.causal_conv1d_update_ref
        function, arguments, axes = {
            "varlen_states": (kernel.causal_conv1d_varlen_states, states, {0: [0], 1: [0]}),
            "ref": (lambda x, ids: ref(x, weight, seq_idx=ids), (x, ids), {0: [0, 2], 1: [0, 1]}),
            "update_ref": (update_ref, (x, x.flip(2), weight), {0: [0], 1: [0]}),
        }[name]
        for position, indices in axes.items():
            mark_unbacked(arguments[position], indices)
        return wrap(function)(*arguments)

    assert_close(run(compiled), run(lambda function: function))


@pytest.mark.parametrize(
    ("keyword", "cached"), [("seq_idx", 0), ("seq_idx", 2), ("cu_seq_lens_q", 0)]
)
def test_a_layer_with_an_unbacked_length(kernel, device, keyword, cached):
    x, weight = torch.randn(1, 2, 5 + cached, device=device), torch.randn(2, 3, device=device)
    values = [[0, 0, 1, 1, 1]] if keyword == "seq_idx" else [0, 2, 5]
    boundaries = torch.tensor(values, device=device)
    mark_unbacked(x, 2)
    mark_unbacked(boundaries, boundaries.dim() - 1)
    layer, keywords = kernel.layers.causal_conv1d_fn(), {keyword: boundaries}
    assert_close(compiled(layer)(x, weight, **keywords), layer(x, weight, **keywords))


def test_a_fuse_that_is_made_in_the_graph_and_an_unbacked_length(kernel, device):
    def conv(x, weight):
        return kernel.causal_conv1d_fn(x, weight, fuse=kernel.Split([4, 4], [2, None]))

    def results(outs):
        return *outs, *torch.autograd.grad(outs, (x, weight), outs)

    x, weight, *_ = leaves(Memory(device), (1, 8, 6), torch.bfloat16)
    mark_unbacked(x, 2)
    for got, want in zip(results(compiled(conv)(x, weight)), results(conv(x, weight)), strict=True):
        assert_as_close(got, want, want)


def test_a_wrong_unbacked_size_is_caught_at_run_time(kernel, device):
    call = valid_call(kernel, Memory(device), "fn")
    call.function = compiled(call.function)
    mark_unbacked(call["x"], 2)
    call.refuses("seq_idx must have shape", ValueError, seq_idx=call["seq_idx"][:, :-1].clone())


@pytest.mark.filterwarnings("ignore:causal_conv1d uses its slower")
@pytest.mark.parametrize(
    ("way", "in_vmap"), [("eager", False), ("op", False), ("eager", True)], indirect=["way"]
)
@pytest.mark.parametrize("name", [name for name in NAMES if name != "backward"])
def test_integer_like_arguments(valid, way, name, in_vmap):
    def run(value):
        call = valid(name, dilation=200)
        call["state_len" if name == "varlen_states" else "dilation"] = value
        return torch.vmap(lambda _: call())(torch.zeros(1)) if in_vmap else call()

    for value in (np.uint8(200), np.array(200), torch.tensor(200)):
        assert_close(run(value), run(200))
    for value in (200.0, np.float32(200), torch.tensor(200.5), "200", None):
        with pytest.raises(TypeError, match=r"(dilation|state_len) must be an integer"):
            run(value)


@pytest.mark.parametrize("kind", [np.uint8, np.int64, torch.tensor])
def test_an_integer_like_dilation_compiles(kernel, device, kind):
    """Dynamo sees the value only of a 64-bit one, so another breaks the graph."""
    conv = torch.compile(kernel.causal_conv1d_fn, fullgraph=kind != np.uint8, backend="aot_eager")
    x, weight = torch.randn(1, 2, 500, device=device), torch.randn(2, 3, device=device)
    for dilation in (200, 3):
        want = kernel.causal_conv1d_fn(x, weight, dilation=dilation)
        assert_close(conv(x, weight, dilation=kind(dilation)), want)


@pytest.mark.parametrize("dilation", [[2], np.array([2]), 2j, torch.tensor(2.5)], ids=repr)
def test_a_compiled_call_refuses_the_dilations_that_an_eager_one_does(kernel, dilation):
    for conv in (kernel.causal_conv1d_fn, torch.compile(kernel.causal_conv1d_fn, backend="eager")):
        with pytest.raises(TypeError, match="dilation must be an integer"):
            conv(torch.ones(1, 1, 5), torch.ones(1, 3), dilation=dilation)


def flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@pytest.mark.parametrize("frozen", [None, "x", "weight"])
@pytest.mark.parametrize("dilation", [1, 3])
def test_flops_are_those_of_conv1d(kernel, device, dilation, frozen):
    module = torch.nn.Conv1d(8, 8, 4, dilation=dilation, groups=8, device=device)
    module.weight.requires_grad_(frozen != "weight")
    x = torch.randn(2, 8, 20, device=device, requires_grad=frozen != "x")

    def ours():
        return kernel.causal_conv1d_fn(x, module.weight.squeeze(1), module.bias, dilation=dilation)

    def theirs():
        return module(torch.nn.functional.pad(x, (3 * dilation, 0)))

    assert flops(ours) == flops(theirs) == 2 * x.numel() * 4
    assert flops(lambda: ours().sum().backward()) == flops(lambda: theirs().sum().backward())


@pytest.mark.parametrize("name", ["fn", *POOL_NAMES])
def test_flops_are_those_of_the_convolution(kernel, device, name, fusion):
    call = valid_call(kernel, Memory(device), name, fusion)
    forward = 2 * 4 * call["x"].numel() // fusion.streams
    assert flops(call) == forward
    if name == "fn":
        call["x"].requires_grad_()
        assert flops(lambda: tree_leaves(call())[0].sum().backward()) == 2 * forward


def test_the_first_counter_counts_though_it_is_imported_after_the_package(in_new_process):
    in_new_process("""
        kernel = load()
        from torch.utils.flop_counter import FlopCounterMode
        with FlopCounterMode(display=False) as counter:
            kernel.causal_conv1d_fn(torch.ones(1, 1, 5), torch.ones(1, 3))
        assert counter.get_total_flops() == 30
    """)
