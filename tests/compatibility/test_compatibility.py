"""The reference functions and the autograd function of the Dao-AILab package."""

from types import SimpleNamespace

import pytest
import torch

from support.cases import Conv, Update, VarlenStates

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


def test_final_states_out_is_ignored_unless_final_states_are_returned(kernel, memory):
    x, weight, states = memory.randn((2, 8, 9)), memory.randn((8, 4)), memory.randn((2, 8, 3))
    assert kernel.causal_conv1d_fn(x, weight, final_states_out=states).shape == x.shape
    memory.assert_unchanged()


def test_the_autograd_function_takes_the_eight_positional_arguments(kernel, device):
    def through_apply(cu_seqlens, dilation, **given):
        names = "x weight bias seq_idx initial_states return_final_states final_states_out"
        arguments = [given.get(name) for name in (*names.split(), "activation")]
        return kernel.causal_conv1d_interface.CausalConv1dFn.apply(*arguments)

    case = Conv((2, 8, 20), "cl", initial=True, final="given", ids="padded")
    case.check(SimpleNamespace(causal_conv1d_fn=through_apply), device)
