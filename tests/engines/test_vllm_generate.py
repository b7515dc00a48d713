"""vLLM's whole engine, on the CPU, against transformers on a tiny Mamba2."""

import importlib
from unittest import mock

import comparisons
import engine_setup
import pytest
import torch

engine_setup.prepare()

OPS = "vllm.model_executor.layers.mamba.ops"
PROMPTS = [[5, 9, 17, 33, 2, 8, 70, 41, 11, 90, 3], [7, 21, 99]]
LAYERS, NEW_TOKENS = 2, 6

pytestmark = comparisons.on_the_cpu


@pytest.fixture
def vllm(monkeypatch):
    """The wheel has no CPU library, so the Mamba layers keep their Triton kernels."""
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    from vllm.platforms import current_platform

    monkeypatch.setattr(torch.ops._C, "init_cpu_memory_env", lambda *_: None, raising=False)
    for name in ("vllm._custom_ops", "vllm.v1.attention.backends.utils"):
        importlib.import_module(name)  # These must see the true platform.
    with mock.patch.object(type(current_platform), "is_cpu", lambda _: False):
        for name in ("causal_conv1d", "mamba_ssm", "ssd_combined"):
            importlib.import_module(f"{OPS}.{name}")
    dispatch = importlib.import_module(f"{OPS}.ssu_dispatch")
    dispatch._BACKEND_REGISTRY[dispatch.MambaBackendEnum.CPU] = dispatch.TritonSSUBackend

    import vllm
    from vllm.model_executor.models.mamba2 import Mamba2ForCausalLM

    # Given the class, the registry needs no subprocess to inspect it.
    vllm.ModelRegistry.register_model("Mamba2ForCausalLM", Mamba2ForCausalLM)
    return vllm


def greedy(model, prompt):
    tokens = list(prompt)
    for _ in range(NEW_TOKENS):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def test_it_generates_the_tokens_that_transformers_does(vllm, calls, tmp_path):
    from transformers import Mamba2Config, Mamba2ForCausalLM

    config = Mamba2Config(
        vocab_size=128,
        hidden_size=32,
        state_size=16,
        num_hidden_layers=LAYERS,
        num_heads=4,
        head_dim=16,
        n_groups=1,
        chunk_size=16,
        initializer_range=0.5,
        tie_word_embeddings=False,
    )
    model = Mamba2ForCausalLM(config).eval()
    model.save_pretrained(tmp_path)
    wanted = [greedy(model, prompt) for prompt in PROMPTS]

    with comparisons.plugin_log("vllm") as log:
        llm = vllm.LLM(
            str(tmp_path),
            skip_tokenizer_init=True,
            dtype="float32",
            max_model_len=64,
            max_num_seqs=2,
            max_num_batched_tokens=8,  # so the first prompt takes two chunks
            kv_cache_memory_bytes=1 << 22,
            enable_prefix_caching=False,
            enforce_eager=True,
            compilation_config={"mode": 0, "custom_ops": ["none"]},
        )
        calls.clear()
        outputs = llm.generate(
            [{"prompt_token_ids": prompt} for prompt in PROMPTS],
            vllm.SamplingParams(
                temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False
            ),
            use_tqdm=False,
        )
    assert [list(output.outputs[0].token_ids) for output in outputs] == wanted
    assert calls == {"prefill": 2 * LAYERS, "update": (NEW_TOKENS - 1) * LAYERS}
    assert [" is on: " in message for message in log] == [True]
