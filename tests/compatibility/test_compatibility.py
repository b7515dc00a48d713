"""The Dao-AILab package's paths, signatures and other functions, and the engines' signatures."""

import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch

from support.cases import Conv, Update, VarlenStates

pytestmark = pytest.mark.kernels_ci

FN = (
    "x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, "
    "final_states_out=None, activation=None"
)
UPDATE = (
    "x, conv_state, weight, bias=None, activation=None, cache_seqlens=None, conv_state_indices=None"
)
SIGNATURES = {
    ":causal_conv1d_fn": FN,
    ":causal_conv1d_update": UPDATE,
    "causal_conv1d_interface:causal_conv1d_fn": FN,
    "causal_conv1d_interface:causal_conv1d_update": UPDATE,
    "causal_conv1d_interface:causal_conv1d_ref": "x, weight, bias=None, initial_states=None, "
    "return_final_states=False, final_states_out=None, activation=None, seq_idx=None",
    "causal_conv1d_interface:causal_conv1d_update_ref": "x, conv_state, weight, bias=None, "
    "activation=None, cache_seqlens=None",
    "causal_conv1d_varlen:causal_conv1d_varlen_states": "x, cu_seqlens, state_len",
    "causal_conv1d_varlen:causal_conv1d_varlen_states_ref": "x, cu_seqlens, state_len",
    "cpp_functions:causal_conv1d_fwd_function": "x, weight, bias, seq_idx, initial_states, "
    "final_states_out, silu_activation",
    "cpp_functions:causal_conv1d_bwd_function": "x, weight, bias, dout, seq_idx, initial_states, "
    "dfinal_states, dx, return_dinitial_states, silu_activation",
    "cpp_functions:causal_conv1d_update_function": "x, conv_state, weight, bias, silu_activation, "
    "cache_seqlens, conv_state_indices",
    "engines.vllm:causal_conv1d_fn": "x, weight, bias, conv_states, query_start_loc, "
    "cache_indices=None, has_initial_state=None, activation='silu', pad_slot_id=-1, "
    "null_block_id=0, metadata=None, validate_data=False",
    "engines.vllm:causal_conv1d_update": "x, conv_state, weight, bias=None, activation=None, "
    "conv_state_indices=None, num_accepted_tokens=None, query_start_loc=None, max_query_len=-1, "
    "null_block_id=0, validate_data=False, out=None, enable_pdl=False",
    "engines.sglang:causal_conv1d_fn": "x, weight, bias, conv_states, query_start_loc, "
    "seq_lens_cpu, cache_indices=None, has_initial_state=None, activation='silu', pad_slot_id=-1, "
    "validate_data=False, block_table=None, output_split_size=0, **kwargs",
    "engines.sglang:causal_conv1d_update": "x, conv_state, weight, bias=None, activation=None, "
    "cache_seqlens=None, conv_state_indices=None, num_accept_tokens=None, "
    "intermediate_conv_window=None, intermediate_state_indices=None, retrieve_next_token=None, "
    "retrieve_next_sibling=None, retrieve_parent_token=None, pad_slot_id=-1, metadata=None, "
    "validate_data=False",
}


@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(kernel, path):
    """Only optional keywords may be added, and none to an engine's function."""
    module, name = path.split(":")
    function = getattr(importlib.import_module(f".{module}", kernel.__name__), name)
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.kind != each.KEYWORD_ONLY or each.default is each.empty or "engines" in path
    ]
    assert str(inspect.Signature(parameters)) == f"({SIGNATURES[path]})"


def test_public_names(kernel):
    functions = {path[1:] for path in SIGNATURES if path.startswith(":")}
    assert functions | {"layers", "cpp_functions"} <= set(kernel.__all__)
    modules = ["causal_conv1d_interface", "causal_conv1d_varlen"]
    assert all(hasattr(kernel, name) for name in [*kernel.__all__, *modules, "__version__"])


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
    not_in_update = "conv_state_indices dilation pad_slot_id out fuse"
    refs = SimpleNamespace(
        causal_conv1d_fn=without(interface.causal_conv1d_ref, "cu_seqlens dilation fuse"),
        causal_conv1d_update=without(interface.causal_conv1d_update_ref, not_in_update),
        causal_conv1d_varlen_states=kernel.causal_conv1d_varlen.causal_conv1d_varlen_states_ref,
    )
    case.check(refs, device)


def test_final_states_out_is_ignored_unless_final_states_are_returned(kernel, memory):
    x, weight, states = memory.randn((2, 8, 9)), memory.randn((8, 4)), memory.randn((2, 8, 3))
    assert kernel.causal_conv1d_fn(x, weight, final_states_out=states).shape == x.shape
    memory.assert_unchanged()


def test_the_autograd_function_takes_the_eight_positional_arguments(kernel, device):
    def through_apply(cu_seqlens, dilation, fuse, **given):
        names = "x weight bias seq_idx initial_states return_final_states final_states_out"
        arguments = [given.get(name) for name in (*names.split(), "activation")]
        return kernel.causal_conv1d_interface.CausalConv1dFn.apply(*arguments)

    case = Conv((2, 8, 20), "cl", initial=True, final="given", ids="padded")
    case.check(SimpleNamespace(causal_conv1d_fn=through_apply), device)
