"""vLLM's loader, kernels and layers."""

import importlib
from types import SimpleNamespace
from unittest import mock

import comparisons
import engine_setup
import pytest
import torch
from comparisons import compare_layer, indices, on_the_cpu, randomized

from support.engine_calls import VLLM, VLLM_STEPS

engine_setup.prepare()

MAMBA = "vllm.model_executor.layers.mamba"
OPS = f"{MAMBA}.ops.causal_conv1d"
HIDDEN, BLOCKS, DRAFTS = 32, 10, 2

with_and_without_drafts = pytest.mark.parametrize("drafts", [0, DRAFTS])


@pytest.fixture(scope="module", autouse=True)
def log(kernel):
    engine_setup.let_vllm_run_on_any_host()
    importlib.import_module(f"{MAMBA}.short_conv")  # before the plug-in; the other layers after
    from vllm.plugins import load_general_plugins

    with comparisons.as_a_tested_release("vllm") as messages:
        # The layers run in float32 here, whose drafts would stay with vLLM.
        with mock.patch.object(kernel.engines._handed_back, "RULES", {}):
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


@pytest.fixture
def config():
    from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config

    config = VllmConfig(device_config=DeviceConfig("cpu"))
    group = SimpleNamespace(rank_in_group=0, world_size=1)
    with set_current_vllm_config(config), mock.patch("vllm.distributed.parallel_state._TP", group):
        yield config


def mixed_batch(drafts):
    """The tokens of two decodes and two prefills, and the fields of their metadata."""
    from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

    offsets, decoded = indices([0, 11, 14]), 5 if drafts else 2
    table = compute_causal_conv1d_metadata(offsets, device=torch.device("cpu"))
    return torch.randn(decoded + 14, HIDDEN), {
        **dict(zip(("nums_dict", "batch_ptr", "token_chunk_offset_ptr"), table)),
        "num_reqs": 4,
        "seq_lens": None,
        "num_prefills": 2,
        "num_prefill_tokens": 14,
        "query_start_loc_p": offsets,
        "state_indices_tensor_p": indices([2, 5]),
        "has_initial_states_p": torch.tensor([True, False]),
        "num_decodes": 2,
        "num_decode_tokens": decoded,
        "query_start_loc_d": indices([0, 3, 5]) if drafts else None,
        "state_indices_tensor_d": indices([[1, 6, 7], [3, 8, 9]])[:, : 1 + drafts],
        "num_accepted_tokens": indices([2, 3]) if drafts else None,
    }


@on_the_cpu
@with_and_without_drafts
@pytest.mark.parametrize("width", [3, 7])
def test_short_conv(config, drafts, width, calls):
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.mamba import short_conv

    options = SimpleNamespace(conv_L_cache=width, conv_bias=True)
    layer = randomized(short_conv.ShortConv(options, HIDDEN, 0, prefix="conv"))
    layer.kv_cache = (torch.randn(BLOCKS, width - 1 + drafts, HIDDEN),)
    x, fields = mixed_batch(drafts)

    def run():
        out = torch.zeros_like(x)
        with set_forward_context({"conv": short_conv.ShortConvAttentionMetadata(**fields)}, config):
            layer(x, out)
        return out

    counted = compare_layer(run, [short_conv], calls, layer.kv_cache)
    assert counted == {"prefill": 1, "draft" if drafts else "update": 1}


@on_the_cpu
@with_and_without_drafts
def test_mamba2(config, drafts, calls, monkeypatch):
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.mamba import mamba_mixer2
    from vllm.model_executor.layers.mamba.ops import ssu_dispatch
    from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadata

    backend = ssu_dispatch.TritonSSUBackend(config.mamba_config)
    monkeypatch.setattr(ssu_dispatch, "_mamba_ssu_backend", backend)
    layer = mamba_mixer2.MambaMixer2(
        hidden_size=HIDDEN,
        ssm_state_size=16,
        conv_kernel_size=4,
        intermediate_size=64,
        use_conv_bias=True,
        use_bias=False,
        num_heads=4,
        head_dim=16,
        cache_config=config.cache_config,
        prefix="mixer",
    )
    randomized(layer).A.abs_().neg_()
    layer.num_spec = drafts
    pool, states = torch.randn(BLOCKS, 3 + drafts, 96), torch.randn(BLOCKS, 4, 16, 16)
    layer.kv_cache = pool, states
    x, fields = mixed_batch(drafts)
    metadata = Mamba2AttentionMetadata(
        **fields,
        prep_initial_states=True,
        chunk_size=16,
        seq_idx_p=indices([0, 1]),
        cu_chunk_seqlen_p=fields["query_start_loc_p"],
        last_chunk_indices_p=indices([0, 1]),
    )

    def run():
        with set_forward_context({"mixer": metadata}, config):
            return layer(x)

    counted = compare_layer(run, [mamba_mixer2], calls, [pool], [states])
    assert counted == {"prefill": 1, "draft" if drafts else "update": 1}
