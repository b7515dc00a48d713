"""The Dao-AILab package's module paths and signatures, and what each release stored."""

import importlib
import inspect
import operator

import pytest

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
}


@pytest.mark.kernels_ci
@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(kernel, path):
    """Only optional keywords may be added."""
    module, name = path.split(":")
    function = operator.attrgetter(name)(importlib.import_module(f".{module}", kernel.__name__))
    positional = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.kind != each.KEYWORD_ONLY or each.default is each.empty
    ]
    assert str(inspect.Signature(positional)) == f"({SIGNATURES[path]})"


@pytest.mark.kernels_ci
def test_public_names(kernel):
    functions = {path[1:] for path in SIGNATURES if path.startswith(":")}
    assert functions | {"layers", "cpp_functions"} <= set(kernel.__all__)
    modules = ["causal_conv1d_interface", "causal_conv1d_varlen"]
    assert all(hasattr(kernel, name) for name in [*kernel.__all__, *modules, "__version__"])


def test_exported_programs_load_and_give_the_same_results(check_released):
    check_released("*.pt2", "programs.py")


def test_pickled_modules_load_and_give_the_same_results(check_released):
    check_released("modules.pt", "pickles.py", "modules")
