"""Random-weight transformers models, as small as will still run their convolutions."""

import importlib
import sys

import torch

COMMON = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 1}
LFM = {**ATTENTION, "intermediate_size": 32, "layer_types": ["conv", "full_attention"]}
QWEN = {
    **ATTENTION,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "experts_implementation": "batched_mm",
}

# The model's folder in transformers: its class and its settings.
MODELS = {
    "mamba": ("Mamba", {"state_size": 4, "num_hidden_layers": 1, "use_associative_scan": False}),
    "mamba2": (
        "Mamba2",
        {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 8}
        | {"num_hidden_layers": 1},
    ),
    "falcon_h1": (
        "FalconH1",
        {**ATTENTION, "intermediate_size": 32, "mamba_d_ssm": 32, "mamba_n_heads": 2}
        | {"mamba_d_state": 8, "mamba_chunk_size": 8, "num_hidden_layers": 1},
    ),
    "qwen3_next": ("Qwen3Next", {**QWEN, "layer_types": ["linear_attention", "full_attention"]}),
    "lfm2": ("Lfm2", {**LFM, "conv_bias": True}),
    "lfm3": ("Lfm3", {**LFM, "head_dim": 16}),
    "qwen4_moe": (
        "Qwen4Moe",
        {**QWEN, "layer_types": ["linear_attention", "indexed_attention"]}
        | {"indexer_head_dim": 16, "hc_count": 2, "hc_lowrank": 8}
        # This adds the dilated convolution.
        | {"ple_layer_ids": [1], "heads_per_ngram": 1, "ngram_vocab_size_base": 50},
    ),
}


def tiny_model(name, device):
    """Loads its module anew, as that looks for packages on loading and keeps mapped layers."""
    module_name = f"transformers.models.{name}.modeling_{name}"
    sys.modules.pop(module_name, None)
    prefix, settings = MODELS[name]
    model_class = getattr(importlib.import_module(module_name), f"{prefix}ForCausalLM")
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**COMMON | TOKENS | settings))
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):  # Some start at zero, which would hide a fault.
            for parameter in module.parameters():
                torch.nn.init.normal_(parameter, std=0.5)
    return model.to(device)
