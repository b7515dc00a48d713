"""vLLM's loader and kernels. test_vllm_generate.py runs its layers."""

import importlib

import comparisons
import engine_setup
import pytest
import torch

from support.engine_calls import VLLM, VLLM_STEPS

engine_setup.prepare()

MAMBA = "vllm.model_executor.layers.mamba"
OPS = f"{MAMBA}.ops.causal_conv1d"


@pytest.fixture(scope="module", autouse=True)
def log():
    from vllm.platforms import current_platform
    from vllm.utils import torch_utils

    if not torch.cuda.is_available():  # It finds no platform, and the base class answers neither.
        type(current_platform).is_pin_memory_available = classmethod(lambda _: False)
        type(current_platform).get_device_name = classmethod(lambda *_: "cpu")
        torch_utils.PIN_MEMORY = False  # before other modules copy it
    importlib.import_module(f"{MAMBA}.short_conv")  # before the plug-in; the other layers after
    from vllm.plugins import load_general_plugins

    with comparisons.as_a_tested_release("vllm") as messages:
        load_general_plugins()
        yield messages


def test_the_loader_turns_it_on(log):
    assert [" is on: " in message for message in log] == [True]


@pytest.mark.parametrize("name", ["short_conv", "mamba_mixer2", "gdn.qwen_gdn_linear_attn"])
def test_a_layer_holds_our_functions(name):
    layer, ops = importlib.import_module(f"{MAMBA}.{name}"), importlib.import_module(OPS)
    for function in ("causal_conv1d_fn", "causal_conv1d_update"):
        assert getattr(layer, function) is getattr(ops, function)
        assert getattr(layer, function).func.__module__ == "causal_conv1d_plugin"


@comparisons.each_device_and_dtype
@pytest.mark.parametrize("call", VLLM, ids=str)
def test_a_call_matches_vllms_kernel(kernel, call, device, dtype):
    comparisons.compare_with_original(kernel, OPS, call, device, dtype)


@comparisons.each_device_and_dtype
@pytest.mark.parametrize("call", VLLM_STEPS[:2], ids=str)
def test_the_plugins_own_comparison_passes(kernel, call, device, dtype):
    comparisons.compare_as_the_plugin_does(kernel, OPS, call, device, dtype)
