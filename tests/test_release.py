"""What release 2.0.0 promised: its module paths, its signatures and its exported programs."""

import importlib
import inspect
import operator
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASED = Path(__file__).with_name("released")

FN = (
    "x, weight, bias=None, seq_idx=None, initial_states=None, return_final_states=False, "
    "final_states_out=None, activation=None, *, cu_seqlens=None, dilation=1"
)
UPDATE = (
    "x, conv_state, weight, bias=None, activation=None, cache_seqlens=None, "
    "conv_state_indices=None, *, dilation=1"
)
PREFILL = (
    "x, conv_state, weight, bias=None, activation=None, *, cu_seqlens, conv_state_indices=None, "
    "has_initial_state=None, dilation=1"
)
SIGNATURES = {
    ":backend_for": "device, dtype=torch.float32",
    ":causal_conv1d_fn": FN,
    ":causal_conv1d_update": UPDATE,
    ":causal_conv1d_prefill": PREFILL,
    ":causal_conv1d_varlen_states": "x, cu_seqlens, state_len",
    ":causal_conv1d_sequence_parallel": "x, weight, bias=None, seq_idx=None, activation=None, *, "
    "dilation=1, group=None",
    "causal_conv1d_interface:causal_conv1d_fn": FN,
    "causal_conv1d_interface:causal_conv1d_update": UPDATE,
    "causal_conv1d_interface:causal_conv1d_prefill": PREFILL,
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
    "layers:causal_conv1d_fn.forward": "self, hidden_states, weight, bias=None, activation=None, "
    "dilation=1, **kwargs",
    "layers:causal_conv1d_fn_undilated.forward": "self, hidden_states, weight, bias=None, "
    "activation=None, **kwargs",
    "layers:causal_conv1d_update.forward": "self, hidden_states, conv_state, weight, bias=None, "
    "activation=None",
}


@pytest.mark.kernels_ci
@pytest.mark.parametrize("path", SIGNATURES)
def test_signature(kernel, path):
    """Only optional keywords may be added."""
    module, name = path.split(":")
    function = operator.attrgetter(name)(importlib.import_module(f".{module}", kernel.__name__))
    released = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.kind != each.KEYWORD_ONLY
        or each.default is each.empty
        or f" {each.name}=" in SIGNATURES[path]
    ]
    assert str(inspect.Signature(released)) == f"({SIGNATURES[path]})"


@pytest.mark.kernels_ci
def test_public_names(kernel):
    functions = {path[1:] for path in SIGNATURES if path.startswith(":")}
    assert functions | {"layers", "cpp_functions"} <= set(kernel.__all__)
    modules = ["causal_conv1d_interface", "causal_conv1d_varlen"]
    assert all(hasattr(kernel, name) for name in [*kernel.__all__, *modules, "__version__"])


def test_exported_programs_load_and_give_the_same_results(kernel, tmp_path):
    """They name the pip package's ops, so the build runs with that package's `_ops.py`."""
    package = shutil.copytree(kernel.__path__[0], tmp_path / "causal_conv1d")
    is_native = kernel.backend_for("cpu") == "cpu"
    libraries = {"cpu": (kernel._ops.ops.name, [])} if is_native else {}
    (package / "_ops.py").write_text(
        f"import torch\nLIBRARIES = {libraries}\nops = torch.ops.causal_conv1d\n"
        "add_op_namespace_prefix = 'causal_conv1d::{}'.format\n"
    )
    output = subprocess.run(
        [sys.executable, RELEASED / "programs.py"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert output.returncode == 0, output.stderr
    assert output.stdout.count(".pt2") == len(list(RELEASED.glob("*/*.pt2"))) > 0
