"""vLLM's whole engine on tiny models, judged by the log-probabilities of transformers in float32.

Each engine has a process of its own. Without a GPU only Mamba2 runs, eagerly and without drafts, as
the wheel has no CPU kernels for the rest.
"""

import collections
import contextlib
import copy
import importlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import comparisons
import engine_setup
import kernels
import pytest
import torch
import transformers

from benchmarks.suites.steps import PORTABLE_SETTINGS, new_process
from support.engine_calls import count_operators

engine_setup.prepare()
# Inductor pads a projection where that times faster, and vLLM's next graph then refuses its pitch.
os.environ["TORCHINDUCTOR_SHAPE_PADDING"] = "0"

ON_GPU = torch.cuda.is_available()
VOCABULARY, TOP = 64, 20
CHUNK, NEW_TOKENS = (256, 24) if ON_GPU else (16, 3)

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "tie_word_embeddings": False}
HYBRID = SIZES | {"num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 2}
HYBRID |= {"intermediate_size": 256}
MAMBA = {"n_groups": 1, "chunk_size": 16}
CONFIGS = {
    "Mamba2": SIZES | MAMBA | {"num_hidden_layers": 1, "num_heads": 4, "state_size": 16},
    "NemotronH": HYBRID | MAMBA | {"mamba_num_heads": 4, "hybrid_override_pattern": "M*M"},
    "Lfm2": HYBRID | {"full_attn_idxs": [1], "conv_dim": 128, "block_dim": 128},
    "Qwen3_5": HYBRID | {"full_attention_interval": 2, "linear_num_key_heads": 1},
}
CONFIGS["Qwen3_5"]["linear_num_value_heads"] = 2
CONFIGS["Lfm2"]["tie_word_embeddings"] = True  # vLLM ties them, whatever the config says.
NGRAMS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}


def tiny_model(name):
    """Its convolutions matter, but text still repeats, so that some drafts are accepted."""
    torch.manual_seed(0)
    model_class = getattr(transformers, f"{name}ForCausalLM")
    model = model_class(model_class.config_class(**CONFIGS[name])).eval().requires_grad_(False)
    for path, weight in model.named_parameters():
        if weight.dim() == 3:
            weight.normal_(std=0.5)
        elif weight.dim() == 2:
            is_output = path.endswith(("out_proj.weight", "o_proj.weight"))
            weight.normal_(std=1 if "embed" in path else (0.2 if is_output else 1) / 128**0.5)
        elif path.endswith("embedding_norm.weight"):  # or a tied head only repeats the last token
            weight.normal_(std=128**-0.5)
    return model.bfloat16().float()


def vllm_on_the_cpu():
    """The wheel has no CPU library, so the Mamba layers keep their Triton kernels."""
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    from vllm.platforms import current_platform

    ops = "vllm.model_executor.layers.mamba.ops"
    torch.ops._C.init_cpu_memory_env = lambda *_: None
    for name in ("vllm._custom_ops", "vllm.v1.attention.backends.utils"):
        importlib.import_module(name)  # These must see the true platform.
    with mock.patch.object(type(current_platform), "is_cpu", lambda _: False):
        for name in ("causal_conv1d", "mamba_ssm", "ssd_combined"):
            importlib.import_module(f"{ops}.{name}")
    dispatch = importlib.import_module(f"{ops}.ssu_dispatch")
    dispatch._BACKEND_REGISTRY[dispatch.MambaBackendEnum.CPU] = dispatch.TritonSSUBackend
    from vllm import ModelRegistry
    from vllm.model_executor.models.mamba2 import Mamba2ForCausalLM

    # Given the class, the registry needs no subprocess to inspect it.
    ModelRegistry.register_model("Mamba2ForCausalLM", Mamba2ForCausalLM)
    compilation = {"mode": 0, "custom_ops": ["none"]}
    return {"dtype": "float32", "enforce_eager": True, "compilation_config": compilation}


@contextlib.contextmanager
def counted(kernel):
    """Yields a counter of what ran. On a GPU the profiler fills it, as it sees inside graphs."""
    if not ON_GPU:
        with pytest.MonkeyPatch.context() as patch:
            yield count_operators(kernel, patch)
        return
    names = {"_forward": "prefill", "fast_decode": "update", "fast_draft": "draft"}
    counts = collections.Counter()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield counts
    for name in (event.name for event in profile.events()):
        counts.update(names[part] for part in names if part in name and "causal_conv1d::" in name)
        counts["vLLM's own"] += name.startswith("_causal_conv1d_")
        counts["graph"] += "GraphLaunch" in name


def answers(llm, batches):
    """Each request's tokens, the likeliest at each new one, and their log-probabilities."""
    from vllm import SamplingParams

    options = {"max_tokens": NEW_TOKENS, "logprobs": TOP, "ignore_eos": True, "detokenize": False}
    sampling, found = SamplingParams(temperature=0, **options), []
    for prompts in batches:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        for request in llm.generate(requests, sampling, use_tqdm=False):
            (output,) = request.outputs
            steps = [[(id, step[id].logprob) for id in step][:TOP] for step in output.logprobs]
            likeliest, logprobs = torch.tensor(steps).unbind(2)
            tokens = torch.tensor([*request.prompt_token_ids, *output.token_ids])
            found.append((tokens, likeliest.long(), logprobs))
    return found


def run_engine(build, folder, has_drafts, has_control):
    kernel = sys.modules["causal_conv1d"] = kernels.get_local_kernel(build)
    settings = PORTABLE_SETTINGS | {"kv_cache_memory_bytes": 2**28} if ON_GPU else {}
    settings |= {"max_model_len": 4 * CHUNK, "max_num_batched_tokens": CHUNK, "max_num_seqs": 4}
    settings |= {} if ON_GPU else vllm_on_the_cpu() | {"kv_cache_memory_bytes": 2**22}
    if has_drafts:
        settings |= {"speculative_config": NGRAMS, "enable_prefix_caching": False}
    else:
        settings |= {"enable_prefix_caching": True, "block_size": 16}
        mock.patch.dict("causal_conv1d_plugin._TESTED", vllm=()).start()  # so it compares first
    from vllm import LLM

    with comparisons.plugin_log("vllm") as log:
        llm = LLM(str(folder), skip_tokenizer_init=True, disable_log_stats=False, **settings)
        block = CHUNK if has_drafts else llm.llm_engine.vllm_config.cache_config.mamba_block_size
        text = torch.randint(VOCABULARY, (3 * CHUNK,), generator=torch.Generator().manual_seed(0))
        # A lost history shows only in a prompt that ends just past a chunk or a cached block.
        edges = [[text[: block + past].tolist()] for past in (2, 1, 3)]
        mixed = [part.tolist() for part in text.tensor_split([3, CHUNK // 2, 2 * CHUNK - 5])]
        answers(llm, [[[1]]])  # keeps the plug-in's comparison out of the counts
        with counted(kernel) as counts:
            run = SimpleNamespace(answers=answers(llm, [*edges, mixed if ON_GPU else mixed[:2]]))
    run.log, run.counts, run.metrics = log, +counts, collections.Counter()
    for metric in llm.get_metrics():
        run.metrics[metric.name.removeprefix("vllm:")] += getattr(metric, "value", 0)
    if has_control:
        prefill = kernel.engines._common.prefill
        kernel.engines._common.prefill = lambda *a, **options: prefill(*a[:-1], None, **options)
        run.without_history = answers(llm, edges[:1])
    return run


def worst_error(model, answers, rounded=None):
    """That of any new token: of the engine, or else of the model `rounded` on the same text."""

    def logprobs(model, tokens, likeliest):
        logits = model(tokens[None, :-1], use_cache=False).logits[0, -NEW_TOKENS:]
        return logits.float().log_softmax(1).gather(1, likeliest)

    errors = [
        (logprobs(rounded, *text) if rounded else given) - logprobs(model, *text)
        for *text, given in answers
    ]
    return torch.cat(errors).abs().mean(1).max().item()


ENGINES = [(name, mode) for name in CONFIGS for mode in ("prefix_caching", "drafts")]


@pytest.mark.parametrize(
    ("name", "mode"), [ENGINES[0], *(pytest.param(*e, marks=pytest.mark.gpu) for e in ENGINES[1:])]
)
def test_it_is_as_accurate_as_transformers(kernel, name, mode, tmp_path, monkeypatch):
    for package in ("causal_conv1d", "fla", "mamba_ssm"):  # transformers would run their kernels
        monkeypatch.setitem(sys.modules, package, None)
    model, has_drafts, has_control = tiny_model(name), mode == "drafts", (name, mode) == ENGINES[0]
    rounded = copy.deepcopy(model).bfloat16()
    rounded.save_pretrained(tmp_path)
    with new_process() as process:
        build = Path(kernel.__path__[0])
        run = process.submit(run_engine, build, tmp_path, has_drafts, has_control).result()

    error = worst_error(model, run.answers)
    limit = 3 * worst_error(model, run.answers, rounded) if ON_GPU else 1e-4
    print(f"{name} with {mode}: an error of {error:.2g} of {limit:.2g}, {dict(run.counts)}")
    assert error < limit
    assert " is on: " in run.log[-1] and not any("leaves some" in line for line in run.log)
    ran = {"draft" if has_drafts else "update", "prefill", *["graph"] * ON_GPU}
    if name == "Qwen3_5" and has_drafts:  # vLLM has a private kernel for these prefills.
        ran.remove("prefill")
    assert ran <= set(run.counts) and "vLLM's own" not in run.counts
    if has_drafts:
        accepted = run.metrics["spec_decode_num_accepted_tokens"]
        assert 0 < accepted < run.metrics["spec_decode_num_draft_tokens"]
    else:
        assert run.metrics["prefix_cache_hits"] > 0
    if has_control:
        assert worst_error(model, run.without_history) > 2 * limit
