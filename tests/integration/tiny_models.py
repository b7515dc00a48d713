"""Random-weight transformers models, as small as will still run their convolutions."""

import copy
import dataclasses
import functools
import importlib
import re
from pathlib import Path

import torch
import transformers
from kernels import Mode, kernelize, use_kernel_mapping


def _search(pattern):
    files = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    return sorted(path.parent.name for path in files if re.search(pattern, path.read_bytes()))


# The folder of each model that calls the convolution, and of each other with a grouped nn.Conv1d.
EVERY_MODEL = _search(rb"causal_conv1d_(forward|fn)\(")
GROUPED = set(_search(rb"Conv1d\((?:[^()]|\([^()]*\))*groups=")) - set(EVERY_MODEL)


def _by_name(names_by_value):
    return {name: value for value, names in names_by_value.items() for name in names.split()}


# A model takes those that its configuration has.
SIZES = {
    0: "pad_token_id",
    1: "bos_token_id n_group topk_group n_groups first_k_dense_replace num_dense_layers",
    2: """eos_token_id num_hidden_layers num_attention_heads num_key_value_heads num_layers
        num_blocks swa_num_attention_heads swa_num_key_value_heads linear_num_heads hc_count hc_mult
        linear_num_key_heads linear_num_value_heads num_experts num_local_experts n_routed_experts
        num_experts_per_tok conf_num_hidden_layers speech_encoder_layers""",
    4: "num_heads mamba_n_heads mamba_num_heads",
    8: """state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size hc_lowrank
        linear_head_dim linear_key_head_dim linear_value_head_dim context_size decoder_dim
        subsampling_conv_channels nemo_conv_channels""",
    16: """head_dim swa_head_dim mamba_head_dim v_head_dim qk_nope_head_dim index_head_dim
        indexer_head_dim kv_lora_rank q_lora_rank moe_intermediate_size shared_intermediate_size
        shared_expert_intermediate_size num_mel_bins input_feat_size input_dim input_size
        feature_projection_input_dim""",
    24: "index_n_heads indexer_n_heads",  # With few, a top-k has ties, which look like leaks.
    32: """hidden_size intermediate_size hidden_dim ext_pw_out_channel
        depthwise_separable_out_channel speech_encoder_intermediate_size""",
    96: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
SETTINGS = {"initializer_range": 0.2, "use_associative_scan": False, "router_aux_loss_coef": 0.0}
SETTINGS |= _by_name(SIZES)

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
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "zamba": ZAMBA,
    "zamba2": ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
    "fun_asr_nano": {"num_timestamp_prediction_layers": 1},
    "gemma4": {"subsampling_conv_channels": [16, 4]},
    "muse_spark": ONE_LAYER | {"patch_sizes": [2], "hidden_sizes": [8], "depths": [1]},
    "qwen3_omni_moe": {"upsample_rates": (2,), "num_quantizers": 2},
    "vibevoice_acoustic_tokenizer": {"downsampling_ratios": [2], "depths": [1, 1]},
}


# Each multimodal model, and the model that it holds for text.
_OWN_TEXT = "inkling inkling2 inkling2_loop qwen3_5 qwen3_5_moe qwen4 qwen4_exp qwen4_moe"
MULTIMODAL = {name: name for name in _OWN_TEXT.split()}
MULTIMODAL |= {"lfm2_vl": "lfm2", "lfm3_vl": "lfm3", "nemotron_h_omni": "nemotron_h"}
MULTIMODAL |= dict.fromkeys(["minicpm_ocr", "minicpmv4_6", "minicpmv4_7"], "qwen3_5")
IMAGE_TOKEN = 95

# For the towers of a multimodal model, and what joins them to the text.
TOWER_SIZES = {
    1: "depth num_hidden_layers num_heads num_attention_heads num_key_value_heads",
    2: "patch_size video_temporal_patch_size",
    16: """hidden_size intermediate_size projection_intermediate_size projector_hidden_size
        vision_hidden_size image_size max_img_size num_patches num_position_embeddings""",
    32: "out_hidden_size text_hidden_size",
}
TOWER = _by_name(TOWER_SIZES) | {"image_token_id": IMAGE_TOKEN, "insert_layer_id": 0}

# The models that call a causal depthwise nn.Conv1d, by how the name of the tested class ends.
DIRECT_CLASSES = {
    "Encoder": "fun_asr_nano nemotron_asr_streaming",
    "AudioEncoder": "gemma3n",
    "AudioModel": "gemma4 muse_spark phi4_multimodal",
    "CTCEncoder": "granite_speech granite_speech_plus",
    "Code2Wav": "qwen3_omni_moe",
    "ForCausalLM": "recurrent_gemma zaya",
    "SpeechEncoder": "seamless_m4t_v2",
    "EncoderModel": "vibevoice_acoustic_tokenizer",
    "BertModel": "wav2vec2_bert",
}
DIRECT = _by_name(DIRECT_CLASSES)


def config_of(cls, common=SETTINGS, **settings):
    fields = {field.name for field in dataclasses.fields(cls)}
    return cls(**{name: value for name, value in common.items() if name in fields} | settings)


def _with_towers(cls, text_config):
    towers = {
        name: config_of(type(default), TOWER)
        for name in cls.sub_configs.keys() - {"text_config"}
        if (default := getattr(cls(), name)) is not None
    }
    return config_of(cls, TOWER, text_config=text_config, **towers)


def _model_class(name, kinds):
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    own = [each for each in vars(module) if each.lower().startswith(name[:3])]
    return getattr(module, next(each for kind in kinds for each in own if each.endswith(kind)))


def new_model(name, **settings):
    """`name` is a folder of transformers, or "multimodal " and a key of `MULTIMODAL`."""
    folder = name.removeprefix("multimodal ")
    text = folder if folder == name else MULTIMODAL[folder]
    kinds = ("ForCausalLM", "ForConditionalGeneration", "DecoderModel")
    cls = _model_class(text, [DIRECT[text]] if text in DIRECT else kinds)
    own = OWN_SETTINGS.get(text, {} if text in DIRECT else HYBRID)
    settings = own | {"experts_implementation": "batched_mm"} | settings
    config_class = cls.config_class.sub_configs.get("text_config", cls.config_class)
    config = config_of(config_class, **settings)
    if folder != name:
        cls = _model_class(folder, ("ForConditionalGeneration", "Reasoning_V3"))
    if not isinstance(config, cls.config_class):
        config = _with_towers(cls.config_class, config)
    torch.manual_seed(0)
    model = cls(config)
    with torch.no_grad():  # A parameter at zero, or a scan that forgets at once, would hide a leak.
        for path, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.3 if "conv" in path else 0.05)
            if path.endswith("A_log"):
                parameter.fill_(-3)
            elif path.endswith(("dt_bias", "dt_proj.bias", "dt_proj_bias")):
                parameter.zero_()
    return model


_built = functools.cache(new_model)


def tiny_model(name, device, **settings):
    return copy.deepcopy(_built(name, **settings)).to(device)


@dataclasses.dataclass(frozen=True)
class Repository:
    layer: type

    def load(self):
        return self.layer


def with_layers(model, device, **layers):
    """Puts layers in place of transformers' functions or modules, as a hub kernel's would be."""
    mapping = {name: {device: Repository(layer)} for name, layer in layers.items()}
    with use_kernel_mapping(mapping, inherit_mapping=False):
        return kernelize(model, mode=Mode.TRAINING)
