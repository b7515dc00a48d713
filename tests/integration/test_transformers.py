"""transformers on the hub layers and on the installed package, against the stock model."""

import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch
from kernels import LayerRepository, Mode, kernelize, use_kernel_mapping
from model_runs import (
    NEW_TOKENS,
    assert_match,
    compile_forward,
    convolutions,
    generate,
    gradients,
    tokens,
    train,
)
from tiny_models import tiny_model
from transformers.integrations import hub_kernels

PAGE = Path(__file__).parents[2] / "docs/integration.md"
LAYERS = ("causal_conv1d_fn", "causal_conv1d_update")
MODELS = ("mamba", "mamba2", "falcon_h1", "qwen3_next", "lfm2", "lfm3", "qwen4_moe")

pytestmark = pytest.mark.usefixtures("nothing_else_installed")


def through_hub(name, device):
    repo = "kernels-community/causal-conv1d"
    mapping = {
        layer: {device: LayerRepository(repo, layer_name=layer, version=3)} for layer in LAYERS
    }
    with use_kernel_mapping(mapping, inherit_mapping=False):
        return kernelize(tiny_model(name, device), mode=Mode.TRAINING | Mode.TORCH_COMPILE)


@pytest.fixture(params=["hub", "installed"])
def route(request):
    return request.param


@pytest.fixture
def load(route, device, install, monkeypatch):
    def installed(name):
        install()
        # Transformers would keep CPU tensors from the package, and the route untested in CI.
        monkeypatch.setitem(hub_kernels._PACKAGE_SUPPORTED_DEVICES, "causal_conv1d", (device,))
        return tiny_model(name, device)

    return installed if route == "installed" else lambda name: through_hub(name, device)


@pytest.mark.parametrize("name", MODELS)
def test_trains_and_generates_as_the_stock_model(name, device, route, load, calls):
    ids, short = tokens(device), tokens(device, length=2)
    stock = tiny_model(name, device)
    wanted = train(stock, ids), generate(stock, ids), generate(stock, short)
    assert not calls

    model = load(name)
    # Transformers sends an installed package no dilated filter, and decodes one without an update.
    served = convolutions(model, dilated=route == "hub")
    assert_match(train(model, ids), wanted[0])
    assert calls == {"forward": served, "backward": served}
    for prompt, want in zip((ids, short), wanted[1:], strict=True):
        calls.clear()
        assert_match(generate(model, prompt), want)
        assert calls["update"] == convolutions(model, dilated=False) * (NEW_TOKENS - 1)
        assert calls.total() == served * NEW_TOKENS


@pytest.mark.sampled
@pytest.mark.parametrize("run", [generate, train])
@pytest.mark.parametrize("name", MODELS[::-1])  # the slowest first
def test_compiled(name, run, device, calls):
    ids = tokens(device, length=5)
    want = run(tiny_model(name, device), ids)
    model = through_hub(name, device)
    # Inductor takes several times as long, and gets the same ops from each model.
    with_inductor = name == "lfm2" and (run is train or device == "cuda")
    traced = compile_forward(model, "inductor" if with_inductor else "aot_eager")
    assert_match(run(model, ids), want)
    assert "conv.default" in traced
    if run is train:
        assert calls == {"forward": convolutions(model), "backward": convolutions(model)}
    else:
        assert "conv_update.default" in traced
        assert calls.total() == convolutions(model) * NEW_TOKENS


def test_compiles_whole_as_an_installed_package_or_a_layer(device, route, load, calls):
    says_exporting = torch.compile(lambda x: x * torch.compiler.is_exporting(), backend="eager")
    if route == "installed" and says_exporting(torch.ones(())):
        pytest.skip("this torch reports an export while it compiles, so transformers uses PyTorch")
    ids = tokens(device)
    want = train(tiny_model("lfm3", device), ids)
    model = load("lfm3")
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert_match(train(model, ids), want)
    assert calls == {"forward": 1, "backward": 1}


@pytest.mark.parametrize("keyword", ["seq_idx", "cu_seqlens", "cu_seq_lens_q"])
@pytest.mark.parametrize("name", ["lfm2", "lfm3"])
def test_packed_sequences_equal_separate_ones(name, keyword, device, route, load, calls):
    if route == "installed" and keyword == "cu_seq_lens_q":
        pytest.skip("transformers drops this keyword before it calls an installed package")
    lengths = [9, 1, 2, 12]
    ids = tokens(device, sum(lengths), rows=1)
    stock = tiny_model(name, device).train()
    logits = torch.cat([stock(part, use_cache=False).logits for part in ids.split(lengths, 1)], 1)
    want = {"logits": logits, **gradients(stock, logits)}

    positions = torch.cat([torch.arange(length) for length in lengths])[None].to(device)
    seq_idx = ((positions == 0).cumsum(1) - 1).int()
    offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    boundaries = {keyword: seq_idx if keyword == "seq_idx" else offsets}
    assert_match(train(load(name), ids, position_ids=positions, **boundaries), want)
    assert calls == {"forward": 1, "backward": 1}


def test_ids_with_a_cache_and_a_prompt_shorter_than_the_filter(device, calls):
    ids = tokens(device, length=2)
    want = tiny_model("lfm3", device).eval()(ids, use_cache=True).logits
    got = through_hub("lfm3", device).eval()(ids, use_cache=True, seq_idx=torch.zeros_like(ids))
    assert_match({"logits": got.logits}, {"logits": want})
    assert calls == {"forward": 1}


def test_the_hub_kernels_entries_in_the_docs(device, calls, monkeypatch, tmp_path):
    entries = re.search(r"```text\n(for name.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[
        1
    ]
    source = textwrap.dedent(inspect.getsource(hub_kernels._build_kernel_mapping))
    before, mark, after = source.partition("    # RMS Norm\n")
    exec(
        before + textwrap.indent(entries, "    ") + mark + after, names := vars(hub_kernels).copy()
    )
    layers = ("causal_conv1d_forward", *LAYERS)
    mapping = {
        layer: names["_build_kernel_mapping"]()[layer] for layer in layers
    }  # The rest download.
    monkeypatch.setattr(hub_kernels, "_KERNEL_MAPPING_CACHE", mapping)
    for layer in layers:
        assert mapping[layer]["rocm"] == mapping[layer]["cuda"] == mapping[layer]["cpu"]

    ids, stock = tokens(device), tiny_model("lfm2", device)
    wanted = generate(stock, ids), train(stock, ids)
    stock.save_pretrained(tmp_path)
    with torch.device(device):
        model = type(stock).from_pretrained(tmp_path, use_kernels=True)
    assert_match(generate(model, ids), wanted[0])
    assert_match(train(model, ids), wanted[1])
    assert calls == {"forward": 2, "backward": 1, "update": NEW_TOKENS - 1}
