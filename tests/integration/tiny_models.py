"""Random-weight transformers models, as small as will still run their convolutions."""

import dataclasses
import importlib
import re
import sys
from pathlib import Path

import pytest
import torch
import transformers

needs_forward = pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_conv_state"),
    reason="this transformers has no causal_conv1d_forward",
)

# The folder of each model that calls the convolution.
EVERY_MODEL = sorted(
    path.parent.name
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    if re.search(rb"\bcausal_conv1d_(forward|fn)\(", path.read_bytes())
)

# A model takes those that its configuration has.
SETTINGS = {
    "initializer_range": 0.2,
    "use_associative_scan": False,
    "vocab_size": 96,
    "unpadded_vocab_size": 96,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
} | {
    name: size
    for size, names in {
        1: "n_group topk_group n_groups first_k_dense_replace num_dense_layers",
        2: """num_hidden_layers num_attention_heads num_key_value_heads swa_num_attention_heads
            swa_num_key_value_heads linear_num_heads linear_num_key_heads linear_num_value_heads
            num_experts num_local_experts n_routed_experts num_experts_per_tok hc_count hc_mult
            index_n_heads indexer_n_heads""",
        4: "num_heads mamba_n_heads mamba_num_heads",
        8: """state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size hc_lowrank
            linear_head_dim linear_key_head_dim linear_value_head_dim""",
        16: """head_dim swa_head_dim mamba_head_dim v_head_dim qk_nope_head_dim index_head_dim
            indexer_head_dim kv_lora_rank q_lora_rank moe_intermediate_size
            shared_intermediate_size shared_expert_intermediate_size""",
        32: "hidden_size intermediate_size",
    }.items()
    for name in names.split()
}

ONE_LAYER = {"num_hidden_layers": 1}
LFM = {"layer_types": ["conv", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
INDEXED = {"layer_types": ["linear_attention", "indexed_attention"]}
DILATED = {"ple_layer_ids": [1], "heads_per_ngram": 1, "ngram_vocab_size_base": 50}
ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
QWEN4 = INDEXED | {"indexer_kv_heads": 1, "indexer_budget": 64, "indexer_compress_ratio": 4}

# Where `SETTINGS` and `HYBRID` don't do.
OWN_SETTINGS = {
    "bamba": {"attn_layer_indices": [1]},
    "falcon_h1": ONE_LAYER | {"mamba_d_ssm": 32},
    "falcon_mamba": ONE_LAYER,
    "glm5_next": INDEXED | {"head_dim": 0},
    "inkling": {},
    "inkling2": {},
    "inkling2_loop": {"num_hidden_layers": 3, "n_layers_per_attn_res_block": 1}
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "loop_num_passes": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": LFM | {"conv_bias": True},
    "lfm2_moe": LFM,
    "lfm3": LFM,
    "liquid_codec": {"layer_types": ["conv", "sliding_attention"]},
    "mamba": ONE_LAYER,
    "mamba2": ONE_LAYER,
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention"]},
    "qwen4": QWEN4,
    "qwen4_exp": QWEN4 | DILATED,
    "qwen4_moe": QWEN4 | DILATED,
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
}


# For a model that generates only together with its vision tower.
VISION = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8}
VISION |= {"out_hidden_size": 32, "projection_intermediate_size": 8}


def tiny_config(config_class, settings):
    if "text_config" in config_class.sub_configs:
        text_config = tiny_config(config_class.sub_configs["text_config"], settings)
        return config_class(text_config=text_config, vision_config=VISION)
    fields = {field.name for field in dataclasses.fields(config_class)}
    common = {name: value for name, value in SETTINGS.items() if name in fields}
    return config_class(**common | settings, experts_implementation="batched_mm")


def tiny_model(name, device):
    """Loads its module anew, as that looks for packages on loading."""
    module_name = f"transformers.models.{name}.modeling_{name}"
    sys.modules.pop(module_name, None)
    module = importlib.import_module(module_name)
    kinds = ("ForCausalLM", "ForConditionalGeneration", "DecoderModel")
    cls = getattr(module, next(n for kind in kinds for n in module.__all__ if n.endswith(kind)))
    torch.manual_seed(0)
    model = cls(tiny_config(cls.config_class, OWN_SETTINGS.get(name, HYBRID)))
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):  # Some start at zero, which would hide a fault.
            for parameter in module.parameters():
                torch.nn.init.normal_(parameter, std=0.5)
    return model.to(device)
