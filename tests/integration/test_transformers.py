"""transformers picks this kernel by itself, and no model that runs without it breaks."""

import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from kernels import LayerRepository, Mode, kernelize, use_kernel_mapping
from model_inputs import NEW_TOKENS, marks_for, tokens
from model_runs import Pair, assert_match, generate, one_at_a_time, train
from tiny_models import Repository, tiny_model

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
        pytest.param(FIRST, "package.register()", "0", 5, id="only by register"),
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
    """As `pair`, for a model that is saved and then loaded after `register()`."""
    if kernel.backend_for(device) in ("triton", "pytorch"):
        pytest.skip("the layers stand aside where there is no native library")

    def offline(repository):
        raise FileNotFoundError  # So `kernels` falls back from transformers' own entries.

    def load(name, **settings):
        (stock := tiny_model(name, device, **settings)).save_pretrained(tmp_path)
        options = {"device_map": device, "experts_implementation": "batched_mm"}
        return Pair(stock, type(stock).from_pretrained(tmp_path, **options))

    monkeypatch.setattr(LayerRepository, "load", offline)
    kernel.register()
    return load


@pytest.fixture(params=["register", "use_in"])
def serve(request, load, pair):
    return load if request.param == "register" else pair


@pytest.mark.parametrize("name", ["mamba", "mamba2", "qwen3_next", "lfm2", "qwen4_moe"])
def test_trains_and_generates_as_the_stock_model(name, device, load, calls):
    models = load(name)
    convs = [each for each in models.model.modules() if type(each) is torch.nn.Conv1d]
    served = [conv.dilation for conv in convs if conv.groups > 1]
    models.assert_same(train, tokens(device))
    assert calls == {"forward": len(served), "backward": len(served)}
    for length in (11, 2):
        calls.clear()
        models.assert_same(generate, tokens(device, length))
        # transformers decodes a dilated filter without an update.
        assert calls["update"] == served.count((1,)) * (NEW_TOKENS - 1)
        assert calls.total() == len(served) * NEW_TOKENS


def test_a_loaded_model_pickles(device, load):
    stock, model = load("lfm2")
    Pair(stock, pickle.loads(pickle.dumps(model))).assert_same(train, tokens(device))


def test_it_stands_aside_without_a_native_library(kernel, load):
    with kernel._backends.forced("pytorch"):
        model = load("lfm2").model
        with use_kernel_mapping({}, inherit_mapping=False):
            kernel.register()
            kernelize(model, mode=Mode.INFERENCE)  # This falls back less readily than transformers.
    assert not any("forward" in vars(f) for f in model.model.layers[0].conv._kernel_funcs.values())


def test_it_stands_aside_for_another_signature(device, load, calls, monkeypatch):
    function = type(transformers.models.lfm2.modeling_lfm2.causal_conv1d_forward).forward
    signature = function.__signature__
    fewer = signature.replace(parameters=list(signature.parameters.values())[:-1])
    monkeypatch.setattr(function, "__signature__", fewer)
    train(load("lfm2").model, tokens(device))
    assert calls == {"forward": 1, "backward": 1}  # Through the inner function, which still fits.


def test_an_engine_that_maps_the_same_name_comes_first(device, load, calls):
    class Engine(torch.nn.Module):
        def forward(self, conv1d, x, cache, layer_idx, activation=None, state_idx=0, **kwargs):
            return x

    with use_kernel_mapping({"causal_conv1d_forward": {device: Repository(Engine)}}):
        load("lfm2").model(tokens(device))
    assert not calls


def test_an_activation_that_the_kernel_lacks(serve, device, calls):
    for run in (train, generate):
        serve("mamba2", hidden_act="gelu").assert_same(run, tokens(device))
    assert calls == {"forward": 2, "backward": 1, "update": NEW_TOKENS - 1}


def test_a_filter_that_is_too_wide_for_the_kernel(serve, device):
    serve("lfm2", conv_L_cache=257).assert_same(generate, tokens(device))


@pytest.mark.parametrize("keyword", ["seq_idx", "cu_seqlens", "cu_seq_lens_q"])
def test_marks_that_reach_the_convolution(keyword, device, load, calls):
    models, ids, marks = load("lfm2"), tokens(device, 7), marks_for([4, 3, 2, 5], device, rows=2)
    keywords = {"use_cache": False} | {name: marks[name] for name in ("position_ids", keyword)}
    models.assert_apart(models.model.train()(ids, **keywords).logits, ids, [4, 3, 2, 5])
    assert calls == {"forward": 1, "backward": 1}


def test_offsets_that_skip_the_padding(serve, device):
    ids = tokens(device, 5)
    mask, offsets = ids.new_tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]]), ids.new_tensor([0, 3, 7])
    flash = {"attention_mask": mask, "cu_seq_lens_q": offsets.int(), "max_length_q": 4}
    serve("lfm2").assert_same(lambda model: model(ids, **flash).logits[mask == 1])


@pytest.fixture
def without_the_layer(kernel, device, install, monkeypatch):
    """A function after which a model's file calls the installed package, as on a GPU."""

    def switch(model):
        hub, file = transformers.integrations.hub_kernels, sys.modules[type(model).__module__]
        monkeypatch.setitem(hub._PACKAGE_SUPPORTED_DEVICES, "causal_conv1d", (device,))
        monkeypatch.setattr(hub, "resolve_internal_import", hub.resolve_internal_import)
        monkeypatch.setenv("CAUSAL_CONV1D_TRANSFORMERS", "0")
        install()
        monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
        kernel._offer_to_transformers()
        for name in ("causal_conv1d_fn", "causal_conv1d_update"):
            decorate = hub.use_kernel_func_from_hub_with_fallback(name, "causal_conv1d")
            monkeypatch.setattr(file, name, decorate(lambda *args, **kwargs: None))

    return switch


def test_without_the_layer_an_activation_that_the_kernel_lacks(without_the_layer, device, calls):
    model, ids = tiny_model("mamba2", device, hidden_act="gelu"), tokens(device)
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
    assert_match(torch.cat(got, 1), want)
    if device == "cpu":  # A GPU asserts.
        with pytest.raises(ValueError, match=f"{keyword} must .* end at the number of tokens"):
            run(ids, [4, 3], cache=cache)

    if torch.__version__ < (2, 13):  # transformers then takes a compile for an export.
        return
    model.compile(fullgraph=True, backend="eager")
    got = run(ids, [4, 3], position_ids=marks_for([4, 3], device)["position_ids"], use_cache=False)
    assert_match(got, packed)


@pytest.mark.parametrize(("name", "run"), [("lfm2", generate), ("lfm2", train), ("qwen3_5", train)])
def test_compiled(name, run, serve, device, calls):
    def record(graph, inputs):
        traced.update(str(node.target).partition(".")[2] for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs) if name == "lfm2" else graph

    models, traced = serve(name), set()
    models.model.forward = torch.compile(models.model.forward, backend=record)
    models.assert_same(run, tokens(device, length=5))
    assert traced & {"conv.default", "conv_fused.default"}
    assert calls.total() == (2 if run is train else NEW_TOKENS)


def test_an_export_has_only_core_ops(serve, device):
    (stock, model), ids = serve("lfm2"), tokens(device)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False}
    program = torch.export.export(model.eval(), (), inputs).run_decompositions()
    ops = [node.target for node in program.graph.nodes if hasattr(node.target, "namespace")]
    assert {op.namespace for op in ops} == {"aten"}
    assert ops.count(torch.ops.aten.convolution.default) == 1
    assert_match(program.module()(**inputs).logits, stock(**inputs).logits)


def test_an_exported_model_keeps_samples_apart(pair, device):
    (stock, model), lengths, ids = pair("lfm2"), [4, 3, 2, 5], tokens(device, 7)
    inputs = {"input_ids": ids, "use_cache": False}
    steps, marks = torch.ones_like(ids).cumsum(1), marks_for(lengths, device, rows=2)
    program = torch.export.export(model.eval(), (), inputs | {"position_ids": steps})
    assert not any("causal_conv1d" in str(node.target) for node in program.graph.nodes)
    logits = program.module()(**inputs, position_ids=marks["position_ids"]).logits
    assert_match(logits, one_at_a_time(stock, ids, lengths)["logits"])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@torch.no_grad()
def test_onnx_refuses_samples_that_it_cannot_keep_apart(export, pair, device):
    class Logits(torch.nn.Module):
        def forward(self, ids, mask, positions):
            return self.model(ids, mask, positions).logits

    (stock, model), ids, wrapper = pair("lfm2"), tokens(device, 5), Logits()
    mask = torch.tensor([[1, 1, 0, 1, 1], [0, 0, 1, 1, 1]], device=device)
    inputs, wrapper.model = (ids, mask, (mask.cumsum(1) - 1) * mask), model
    _, run = export(wrapper, inputs, {"ids": {}, "mask": {}, "positions": {}})
    assert_match(run(*inputs)[0][mask == 1], stock(*inputs).logits[mask == 1])
    positions = marks_for([3, 2, 5], device, rows=2)["position_ids"]
    with pytest.raises(Exception, match="out of data bounds"):
        run(ids, torch.ones_like(mask), positions)


@torch.no_grad()
def test_the_onnx_exporter_of_transformers(serve, device):
    from transformers.exporters import OnnxConfig, OnnxExporter

    (stock, model), ids = serve("lfm2"), tokens(device)
    mask = torch.ones_like(ids)
    inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1)}
    program = OnnxExporter().export(model.eval(), dict(inputs), OnnxConfig())
    assert [node.op_type for node in program.program.graph].count("Conv") == 1
    assert_match(program(**inputs).logits.to(device), stock(**inputs).logits)


def test_from_pretrained_initialises_a_module_that_the_checkpoint_lacks(kernel, tmp_path):
    class WithConv(transformers.GPT2Model):
        def __init__(self, config):
            super().__init__(config)
            self.conv = kernel.CausalConv1d(1024)

    config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    conv = WithConv.from_pretrained(tmp_path).conv
    assert 0.9 < conv.weight.std() / config.initializer_range < 1.1
    assert not conv.bias.any()
