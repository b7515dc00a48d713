"""The reference and low-level functions that the Dao-AILab package's callers rely on."""

from types import SimpleNamespace

import pytest
import torch

from support import oracle
from support.cases import Conv, Update, VarlenStates, for_oracle
from support.memory import Memory, poisoned_allocations
from support.oracle import assert_close, assert_same, exact

pytestmark = pytest.mark.kernels_ci


@pytest.mark.parametrize(
    "case",
    [
        Conv((2, 8, 20), "cf", activation=None, bias=False),
        Conv((2, 8, 20), "cf", torch.float32, width=7, initial=True, final="new", ids="padded"),
        Conv((2, 8, 2), "cf", torch.float16, initial=True, final="given"),
        Update((2, 8), "cf", spare_columns=1),
        Update((2, 8, 5), "cf", spare_columns=4, ring=(3, 13)),
        VarlenStates((20, 8), "cf", lengths=(9, 0, 2, 9)),
    ],
    ids=str,
)
def test_ref_functions(kernel, device, case):
    def without(function, names):
        return lambda **given: function(**{k: given[k] for k in given.keys() - names.split()})

    interface = kernel.causal_conv1d_interface
    not_in_update = "conv_state_indices dilation pad_slot_id out"
    refs = SimpleNamespace(
        causal_conv1d_fn=without(interface.causal_conv1d_ref, "cu_seqlens dilation"),
        causal_conv1d_update=without(interface.causal_conv1d_update_ref, not_in_update),
        causal_conv1d_varlen_states=kernel.causal_conv1d_varlen.causal_conv1d_varlen_states_ref,
    )
    case.check(refs, device)


def test_final_states_out_is_ignored_unless_final_states_are_returned(kernel, target):
    memory = Memory(target.device)
    x, weight, states = memory.randn((2, 8, 9)), memory.randn((8, 4)), memory.randn((2, 8, 3))
    assert kernel.causal_conv1d_fn(x, weight, final_states_out=states).shape == x.shape
    memory.assert_unchanged()


@pytest.mark.parametrize("silu", [False, True])
def test_fwd_function_fills_the_final_states(kernel, target, silu):
    memory = Memory(target.device)
    x, weight, bias = memory.randn((2, 8, 9), layout="cl"), memory.randn((8, 4)), memory.randn((8,))
    initial, final = memory.randn((2, 8, 3)), memory.randn((2, 8, 3), layout="cl_slice")
    want, want_final = oracle.conv(
        *map(exact, (x, weight, bias, None, initial)), "silu" if silu else None
    )
    forward = kernel.cpp_functions.causal_conv1d_fwd_function
    assert_close(forward(x, weight, bias, None, initial, final, silu), want)
    assert_same(final, want_final)
    memory.assert_unchanged(but=final)


@pytest.mark.parametrize("with_options", [False, True])
@pytest.mark.parametrize("layout", ["cf", "cl"])
@pytest.mark.parametrize("dx_layout", [None, "cf_slice", "cf_offset", "cl_slice", "cl_odd"])
def test_bwd_function(kernel, target, dx_layout, layout, with_options):
    memory, shape, state_shape = Memory(target.device), (2, 16, 40), (2, 16, 3)
    inputs = {
        "x": memory.randn(shape, layout=layout),
        "weight": memory.randn((16, 4), torch.float32),
        "bias": memory.randn((16,), torch.float16) if with_options else None,
        "initial_states": memory.randn(state_shape) if with_options else None,
    }
    seq_idx = memory.place(torch.arange(80).view(2, 40) // 9, torch.int32) if with_options else None
    upstream = [memory.randn(shape, layout=layout), memory.randn(state_shape)]
    dx = memory.randn(shape, layout=dx_layout) if dx_layout else None
    with poisoned_allocations(target.device):
        results = kernel.cpp_functions.causal_conv1d_bwd_function(
            **inputs,
            dout=upstream[0],
            seq_idx=seq_idx,
            dfinal_states=upstream[1],
            dx=dx,
            return_dinitial_states=with_options,
            silu_activation=True,
        )
    assert dx is None or results[0] is dx
    memory.assert_unchanged(but=dx)

    leaves = {k: v.requires_grad_() for k, v in for_oracle(inputs).items() if v is not None}
    outputs = oracle.conv(**leaves, seq_idx=seq_idx, activation="silu")
    wanted = oracle.gradients(outputs, list(leaves.values()), list(map(exact, upstream)))
    wanted = dict(zip(leaves, wanted))
    for (name, tensor), got in zip(inputs.items(), results, strict=True):
        if tensor is None:
            assert got is None
        else:
            assert got.dtype == tensor.dtype
            assert_close(got, wanted[name], name)


def test_bwd_function_gives_the_gradient_of_absent_initial_states(kernel, target):
    memory = Memory(target.device)
    x, weight, dout = memory.randn((2, 8, 9)), memory.randn((8, 4)), memory.randn((2, 8, 9))
    backward = kernel.cpp_functions.causal_conv1d_bwd_function
    *_, dinitial = backward(x, weight, None, dout, None, None, None, None, True, False)
    zeros = torch.zeros(2, 8, 3, dtype=torch.float64, requires_grad=True)
    want, _ = oracle.conv(exact(x), exact(weight), initial_states=zeros)
    assert_close(dinitial, *oracle.gradients([want], [zeros], [exact(dout)]))


@pytest.mark.parametrize("activation", [None, "silu"])
def test_update_function(kernel, target, activation):
    def update(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices, **_):
        return kernel.cpp_functions.causal_conv1d_update_function(
            x, conv_state, weight, bias, activation == "silu", cache_seqlens, conv_state_indices
        )

    case = Update(
        (3, 8, 2), activation=activation, spare_columns=3, ring=(0, 5, 9), slots=(4, -1, 1)
    )
    case.check(SimpleNamespace(causal_conv1d_update=update), target.device)


def test_the_autograd_function_takes_the_eight_positional_arguments(kernel, device):
    def through_apply(cu_seqlens, dilation, **given):
        names = "x weight bias seq_idx initial_states return_final_states final_states_out"
        arguments = [given.get(name) for name in (*names.split(), "activation")]
        return kernel.causal_conv1d_interface.CausalConv1dFn.apply(*arguments)

    case = Conv((2, 8, 20), "cl", initial=True, final="given", ids="padded")
    case.check(SimpleNamespace(causal_conv1d_fn=through_apply), device)
