"""transformers picks this kernel by itself, and no model that runs without it breaks."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from kernels import LayerRepository, Mode, kernelize, use_kernel_mapping
from model_runs import (
    NEW_TOKENS,
    Repository,
    assert_match,
    compile_forward,
    convolutions,
    generate,
    marks_for,
    one_at_a_time,
    tokens,
    train,
)
from tiny_models import new_model, tiny_model

pytestmark = pytest.mark.usefixtures("nothing_else_installed")

PROGRAM = """
import sys
import kernels, torch, transformers
{before}
model_class = transformers.Lfm2ForCausalLM  # Its file imports the package.
package = sys.modules["causal_conv1d"]
{after}
calls = []
for name in ("causal_conv1d_fn", "causal_conv1d_update"):
    def counted(*args, function=getattr(package, name), **kwargs):
        calls.append(None)
        return function(*args, **kwargs)
    setattr(package._functions, name, counted)

def count(**options):
    calls.clear()
    model = model_class.from_pretrained(sys.argv[1], **options)
    for switch in (lambda: model, model.train, model.eval):
        switch()(torch.ones(1, 5, dtype=torch.long))
    model.generate(torch.ones(1, 5, dtype=torch.long), min_new_tokens=2, max_new_tokens=2)
    return len(calls)
print(count(), count(use_kernels=False))
"""
FIRST = """
import causal_conv1d
assert "transformers.integrations.hub_kernels" not in sys.modules
"""
WRAPPED = """
resolve = transformers.integrations.hub_kernels.resolve_internal_import
assert resolve(package, "causal_conv1d_fn").__wrapped__ is package.causal_conv1d_fn
"""
OWN_ENTRY = """
class Own:
    def load(self):
        raise FileNotFoundError
kernels.register_kernel_mapping({"causal_conv1d_forward": {"cpu": Own()}})
"""


@pytest.mark.parametrize(
    ("before", "after", "switch", "count"),
    [
        pytest.param("", "", "", 5, id="pip install"),
        pytest.param(FIRST, WRAPPED, "", 5, id="imported first"),
        pytest.param("", "", "0", 0, id="turned off"),
        pytest.param(OWN_ENTRY, "", "", 0, id="an entry of the user"),
    ],
)
def test_in_a_new_process(before, after, switch, count, kernel, as_installed, tmp_path):
    if kernel.backend_for("cpu") != "cpu":
        pytest.skip("this build has no native library for the CPU")
    tiny_model("lfm2", "cpu").save_pretrained(tmp_path / "model")
    command = [sys.executable, "-c", PROGRAM.format(before=before, after=after), tmp_path / "model"]
    environment = as_installed | {"CAUSAL_CONV1D_TRANSFORMERS": switch, "HF_HUB_OFFLINE": "1"}
    output = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert output.stdout.split() == [str(count), "0"], output.stderr


@pytest.fixture
def load(kernel, device, monkeypatch, tmp_path):
    """A function that saves a stock model, and loads it after `register()`."""
    if kernel.backend_for(device) in ("triton", "pytorch"):
        pytest.skip("the layers stand aside where there is no native library")

    def offline(repository):
        raise FileNotFoundError  # So `kernels` falls back from transformers' own entries.

    def load(stock):
        stock.save_pretrained(tmp_path)
        return type(stock).from_pretrained(
            tmp_path, device_map=device, experts_implementation="batched_mm"
        )

    monkeypatch.setattr(LayerRepository, "load", offline)
    kernel.register()
    return load


@pytest.fixture(params=["register", "use_in"])
def serve(request, kernel, load):
    """A function that returns a copy of a stock model, on this kernel by either way."""

    def with_use_in(stock):
        model = copy.deepcopy(stock)
        kernel.use_in(model)
        return model

    return load if request.param == "register" else with_use_in


@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_next", "lfm2", "qwen4_moe"])
def test_trains_and_generates_as_the_stock_model(name, device, load, calls):
    ids, short, stock = tokens(device), tokens(device, length=2), tiny_model(name, device)
    wanted = train(stock, ids), generate(stock, ids), generate(stock, short)
    assert not calls

    model = load(stock)
    served = convolutions(model)
    assert_match(train(model, ids), wanted[0])
    assert calls == {"forward": served, "backward": served}
    for prompt, want in zip((ids, short), wanted[1:], strict=True):
        calls.clear()
        assert_match(generate(model, prompt), want)
        # transformers decodes a dilated filter without an update.
        assert calls["update"] == convolutions(model, dilated=False) * (NEW_TOKENS - 1)
        assert calls.total() == served * NEW_TOKENS


def test_a_loaded_model_pickles(device, load):
    stock, ids = tiny_model("lfm2", device), tokens(device)
    assert_match(train(pickle.loads(pickle.dumps(load(stock))), ids), train(stock, ids))


def test_it_stands_aside_without_a_native_library(kernel, device, load):
    with kernel._backends.forced("pytorch"):
        model = load(tiny_model("lfm2", device))
        with use_kernel_mapping({}, inherit_mapping=False):
            kernel.register()
            kernelize(model, mode=Mode.INFERENCE)  # This falls back less readily than transformers.
    assert not any("forward" in vars(f) for f in model.model.layers[0].conv._kernel_funcs.values())


def test_it_stands_aside_for_another_signature(device, load, calls, monkeypatch):
    stock = tiny_model("lfm2", device)
    function = type(sys.modules[type(stock).__module__].causal_conv1d_forward).forward
    signature = function.__signature__
    fewer = signature.replace(parameters=list(signature.parameters.values())[:-1])
    monkeypatch.setattr(function, "__signature__", fewer)
    train(load(stock), tokens(device))
    assert calls == {"forward": 1, "backward": 1}  # Through the inner function, which still fits.


def test_an_engine_that_maps_the_same_name_comes_first(device, load, calls):
    class Engine(torch.nn.Module):
        def forward(self, conv1d, x, cache, layer_idx, activation=None, state_idx=0, **kwargs):
            return x

    with use_kernel_mapping({"causal_conv1d_forward": {device: Repository(Engine)}}):
        load(tiny_model("lfm2", device))(tokens(device))
    assert not calls


def test_an_activation_that_the_kernel_lacks(serve, device, calls):
    stock, ids = new_model("mamba2", hidden_act="gelu").to(device), tokens(device)
    model = serve(stock)
    assert_match(train(model, ids), train(stock, ids))
    assert_match(generate(model, ids), generate(stock, ids))
    assert calls == {"forward": 2, "backward": 1, "update": NEW_TOKENS - 1}


def test_a_filter_that_is_too_wide_for_the_kernel(serve, device):
    stock, ids = new_model("lfm2", conv_L_cache=257).to(device), tokens(device)
    assert_match(generate(serve(stock), ids), generate(stock, ids))


@pytest.mark.parametrize("keyword", ["seq_idx", "cu_seqlens", "cu_seq_lens_q"])
def test_marks_that_reach_the_convolution(keyword, device, load, calls):
    lengths, ids, stock = [4, 3, 2, 5], tokens(device, 7), tiny_model("lfm2", device)
    marks = marks_for(lengths, device, rows=2)
    got = train(load(stock), ids, position_ids=marks["position_ids"], **{keyword: marks[keyword]})
    assert_match(got, one_at_a_time(stock, ids, lengths))
    assert calls == {"forward": 1, "backward": 1}


def test_offsets_that_skip_the_padding(serve, device):
    stock, ids = tiny_model("lfm2", device), tokens(device, 5)
    mask, offsets = ids.new_tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]]), ids.new_tensor([0, 3, 7])
    flash = {"attention_mask": mask, "cu_seq_lens_q": offsets.int(), "max_length_q": 4}
    got, want = (model(ids, **flash).logits[mask == 1] for model in (serve(stock), stock))
    assert_match({"logits": got}, {"logits": want})


@pytest.fixture
def without_the_layer(kernel, device, install, monkeypatch):
    """A function after which a model's file calls the installed package, as on a GPU."""

    def switch(model):
        hub, file = transformers.integrations.hub_kernels, sys.modules[type(model).__module__]
        monkeypatch.setitem(hub._PACKAGE_SUPPORTED_DEVICES, "causal_conv1d", (device,))
        monkeypatch.setattr(hub, "resolve_internal_import", hub.resolve_internal_import)
        monkeypatch.setenv("CAUSAL_CONV1D_TRANSFORMERS", "0")
        install()
        kernel._offer_to_transformers()
        for name in ("causal_conv1d_fn", "causal_conv1d_update"):
            decorate = hub.use_kernel_func_from_hub_with_fallback(name, "causal_conv1d")
            monkeypatch.setattr(file, name, decorate(lambda *args, **kwargs: None))

    return switch


def test_without_the_layer_an_activation_that_the_kernel_lacks(without_the_layer, device, calls):
    model, ids = new_model("mamba2", hidden_act="gelu").to(device), tokens(device)
    want = generate(model, ids)
    without_the_layer(model)
    assert_match(generate(model, ids), want)
    assert calls == {"forward": 1, "update": NEW_TOKENS - 1}


@pytest.mark.parametrize("keyword", ["cu_seqlens", "cu_seq_lens_q"])
@torch.no_grad()
def test_without_the_layer_offsets_beside_a_cache(keyword, without_the_layer, device):
    model, ids = tiny_model("lfm2", device).eval(), tokens(device, 7, rows=1)
    want, packed = model(ids).logits, torch.cat([model(x).logits for x in ids.split(4, 1)], 1)
    without_the_layer(model)

    def run(ids, lengths, **options):
        return model(ids, **{keyword: marks_for(lengths, device)[keyword]}, **options).logits

    cache = transformers.DynamicCache(config=model.config)
    got = [run(part, [part.shape[1]], cache=cache) for part in ids.split([2, 5], 1)]
    assert_match({"logits": torch.cat(got, 1)}, {"logits": want})
    if device == "cpu":  # A GPU asserts.
        with pytest.raises(ValueError, match=f"{keyword} must .* end at the number of tokens"):
            run(ids, [4, 3], cache=cache)

    if torch.__version__ < (2, 13):  # transformers then takes a compile for an export.
        return
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="eager")
    got = run(ids, [4, 3], position_ids=marks_for([4, 3], device)["position_ids"], use_cache=False)
    assert_match({"logits": got}, {"logits": packed})


@pytest.mark.parametrize("run", [generate, train])
def test_compiled(run, device, load, calls):
    ids, stock = tokens(device, length=5), tiny_model("lfm2", device)
    model = load(stock)
    traced = compile_forward(model, "aot_eager")
    assert_match(run(model, ids), run(stock, ids))
    assert "conv.default" in traced and calls.total() == (2 if run is train else NEW_TOKENS)


def test_an_export_has_only_core_ops(serve, device):
    stock, ids = tiny_model("lfm2", device).eval(), tokens(device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    program = torch.export.export(serve(stock), (), inputs).run_decompositions()
    ops = [node.target for node in program.graph.nodes if hasattr(node.target, "namespace")]
    assert {op.namespace for op in ops} == {"aten"}
    assert ops.count(torch.ops.aten.convolution.default) == 1
    assert_match({"logits": program.module()(**inputs).logits}, {"logits": stock(**inputs).logits})


def test_an_exported_model_keeps_samples_apart(pair, device):
    (stock, model), lengths, ids = pair("lfm2"), [4, 3, 2, 5], tokens(device, 7)
    inputs = {"input_ids": ids, "use_cache": False}
    steps, marks = torch.ones_like(ids).cumsum(1), marks_for(lengths, device, rows=2)
    program = torch.export.export(model.eval(), (), inputs | {"position_ids": steps})
    assert not any("causal_conv1d" in str(node.target) for node in program.graph.nodes)
    logits = program.module()(**inputs, position_ids=marks["position_ids"]).logits
    assert_match({"logits": logits}, {"logits": one_at_a_time(stock, ids, lengths)["logits"]})


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [True, False])
@torch.no_grad()
def test_onnx_refuses_samples_that_it_cannot_keep_apart(dynamo, pair, device, tmp_path):
    from onnxruntime import InferenceSession

    def run(*inputs):
        session = InferenceSession(tmp_path / "model.onnx")
        feed = {each.name: x.cpu().numpy() for each, x in zip(session.get_inputs(), inputs)}
        return torch.tensor(session.run(None, feed)[0], device=device)

    class Logits(torch.nn.Module):
        def forward(self, ids, mask, positions):
            return self.model(ids, mask, positions).logits

    (stock, model), ids, wrapper = pair("lfm2"), tokens(device, 5), Logits()
    mask = torch.tensor([[1, 1, 0, 1, 1], [0, 0, 1, 1, 1]], device=device)
    inputs, wrapper.model = (ids, mask, (mask.cumsum(1) - 1) * mask), model
    torch.onnx.export(wrapper.eval(), inputs, tmp_path / "model.onnx", dynamo=dynamo, verbose=False)
    got, want = run(*inputs), stock(*inputs).logits
    assert_match({"logits": got[mask == 1]}, {"logits": want[mask == 1]})
    positions = marks_for([3, 2, 5], device, rows=2)["position_ids"]
    with pytest.raises(Exception, match="out of data bounds"):
        run(ids, torch.ones_like(mask), positions)


@torch.no_grad()
def test_the_onnx_exporter_of_transformers(serve, device):
    from transformers.exporters import OnnxConfig, OnnxExporter

    stock, ids = tiny_model("lfm2", device).eval(), tokens(device)
    mask = torch.ones_like(ids)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1)}
    program = OnnxExporter().export(serve(stock), dict(inputs), OnnxConfig())
    assert [node.op_type for node in program.program.graph].count("Conv") == 1
    assert_match(
        {"logits": program(**inputs).logits.to(device)}, {"logits": stock(**inputs).logits}
    )
