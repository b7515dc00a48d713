"""What `use_in` promises, and its hub layer."""

import copy
import functools
import importlib
import inspect
import pickle
import re
from itertools import product
from pathlib import Path
from types import MethodType

import pytest
import torch
import transformers
from kernels import LayerRepository, Mode, kernelize, use_kernel_mapping
from model_runs import (
    NEW_TOKENS,
    assert_match,
    cache_keyword,
    compile_forward,
    generate,
    gradients,
    tokens,
    train,
    turns,
)
from tiny_models import needs_forward, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.usefixtures("nothing_else_installed")

PAGE = Path(__file__).parents[2] / "docs/integration.md"
LENGTHS = [9, 1, 2, 12]

gated_and_not = pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])


@pytest.fixture
def pair(kernel, device):
    """A function that returns a stock model, and a copy that uses the kernel."""

    def pair(name):
        stock = tiny_model(name, device)
        model = copy.deepcopy(stock)
        kernel.use_in(model)
        return stock, model

    return pair


def with_hub_layer(model, layer, device):
    repository = LayerRepository("kernels-community/causal-conv1d", layer_name=layer, version=3)
    with use_kernel_mapping({layer: {device: repository}}, inherit_mapping=False):
        return kernelize(model, mode=Mode.TRAINING | Mode.TORCH_COMPILE)


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@needs_forward
def test_returns_what_it_replaced_and_the_same_again(kernel, device):
    wanted = {
        "lfm2": {"model.layers.0.conv": ("Lfm2ShortConv.forward",)},
        "lfm3": {"model.layers.0.conv": ("Lfm3ShortConv.forward",)},
        "qwen4_moe": {
            "model.layers.0.linear_attn": ("causal_conv1d_forward",),
            "model.layers.0.ple": ("causal_conv1d_fn",),
        },
    }
    for name, want in wanted.items():
        model = tiny_model(name, device)
        assert kernel.use_in(model) == want
        classes = [type(module) for module in model.modules()]
        assert kernel.use_in(model) == want
        assert classes == [type(module) for module in model.modules()]
        assert len(model.model._forward_pre_hooks) == 1


def test_nothing_to_replace(kernel):
    with pytest.raises(ValueError, match="model has nothing to replace: no module of this Seq"):
        kernel.use_in(torch.nn.Sequential(torch.nn.Conv1d(4, 4, 4), kernel.CausalConv1d(4)))
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        kernel.use_in("LiquidAI/LFM2-350M")


@gated_and_not
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_uses_the_kernel_and_its_own_weights(name, duplicate, pair, device, calls):
    (stock, model), batch = pair(name), packed_batch(device)
    want = train(model, batch["input_ids"], position_ids=batch["position_ids"])
    twin = duplicate(model)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    assert_match(train(twin, batch["input_ids"], position_ids=batch["position_ids"]), want)
    train(type(stock)(stock.config).to(device), batch["input_ids"])
    assert calls == {"forward": 2, "backward": 2}


def test_a_saved_model_loads_as_a_stock_one(pair, device, calls, tmp_path):
    stock, model = pair("lfm2")
    model.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path, use_kernels=False).to(device)
    assert_match(train(loaded, tokens(device)), train(stock, tokens(device)))
    assert not calls


@needs_forward
@gated_and_not
def test_other_hub_kernels_stay_through_train_and_eval(name, kernel, device, calls):
    norms = []

    class Norm(torch.nn.Module):
        def forward(self, hidden_states):
            norms.append(None)
            return type(self).forward(self, hidden_states)

    class Repository:
        def load(self):
            return Norm

    model = tiny_model(name, device)
    layer_name = (
        model.model.layers[0]
        .get_submodule("ffn_norm" if name == "lfm2" else "input_layernorm")
        .kernel_layer_name
    )
    mapping = {layer_name: {device: Repository()}}
    model.kernel_config = transformers.KernelConfig(mapping, inherit_mapping=False)
    model.set_use_kernels(True)
    kernel.use_in(model)
    for switch in (model.eval, model.train, model.eval):
        norms.clear()
        switch()(tokens(device))
        assert norms and calls.pop("forward") == 1


@needs_forward
@gated_and_not
def test_it_comes_before_the_default_hub_convolution(
    name, kernel, device, calls, monkeypatch, tmp_path
):
    """`from_pretrained` kernelizes by default, and again at each `train()` and `eval()`."""
    hub_calls = []

    class Convolution(torch.nn.Module):
        can_torch_compile = True

        def forward(self, hidden_states, weight, bias=None, activation=None, dilation=1, **kwargs):
            hub_calls.append(None)
            return hidden_states

    class Repository:
        def load(self):
            return Convolution

    mapping = {"causal_conv1d_fn": {device: Repository()}}
    monkeypatch.setattr("transformers.integrations.hub_kernels._KERNEL_MAPPING_CACHE", mapping)
    stock, ids = tiny_model(name, device), tokens(device)
    stock.save_pretrained(tmp_path)
    with torch.device(device):
        model = type(stock).from_pretrained(tmp_path)
    model(ids)
    assert len(hub_calls) == 1

    kernel.use_in(model)
    for run, mode in [(train, Mode.TRAINING), (generate, Mode.INFERENCE), (train, Mode.TRAINING)]:
        assert_match(run(model, ids), run(stock, ids))
        assert mode in model.kernels_mode and calls.pop("forward") == 1
    assert len(hub_calls) == 1


def test_a_forward_that_was_wrapped_first_is_refused(kernel, device, calls):
    model = tiny_model("zamba2", device)
    twin = copy.deepcopy(model)
    *_, last = kernel.use_in(twin)
    for each in (model, twin):
        block = each.get_submodule(last)
        block.forward = functools.partial(block.forward)

    with pytest.raises(ValueError, match=f"model has a wrapper around the forward of '{last}'"):
        kernel.use_in(model)
    model(tokens(device))
    assert not calls
    blocks = kernel.use_in(twin)
    twin(tokens(device))
    assert calls == {"forward": len(blocks)}


def test_a_copy_keeps_a_later_subclass(pair):
    block = pair("lfm2")[1].model.layers[0].conv
    block.__class__ = type("Later", (type(block),), {})
    assert type(copy.deepcopy(block)) is type(block)


@gated_and_not
def test_needs_no_kernels_library(name, pair, device, calls, monkeypatch):
    for module, decorator in product(
        ["transformers.integrations", "transformers.integrations.hub_kernels"],
        ["use_kernel_forward_from_hub", "use_kernelized_func"],
    ):
        monkeypatch.setattr(importlib.import_module(module), decorator, lambda _: lambda f: f)
    stock, model = pair(name)
    assert inspect.isfunction(inspect.getmodule(stock).causal_conv1d_fn)
    assert_match(generate(model, tokens(device)), generate(stock, tokens(device)))
    assert calls == {"forward": 1, "update": NEW_TOKENS - 1}


def test_keeps_the_hooks_of_a_device_map(kernel, device, calls):
    """As accelerate sets them: on the block, and on its filter, whose weights may be offloaded."""
    model, events = tiny_model("lfm2", device), []
    block = model.model.layers[0].conv

    class Hook:
        def pre_forward(self, module):
            events.append("load")

        def post_forward(self, module, output):
            events.append("offload")

    def hooked(self, *args, **kwargs):
        events.append("move")
        return self._old_forward(*args, **kwargs)

    block.conv._hf_hook = Hook()
    block._old_forward, block.forward = block.forward, MethodType(hooked, block)
    kernel.use_in(model)
    model(tokens(device))
    assert events == ["move", "load", "offload"]
    assert calls == {"forward": 1}


@pytest.mark.parametrize(("name", "run"), [("lfm2", generate), ("qwen3_5", train)])
def test_compiled(name, run, pair, device, calls):
    (stock, model), ids = pair(name), tokens(device, length=5)
    traced = compile_forward(model, "aot_eager" if name == "lfm2" else "eager")
    assert_match(run(model, ids), run(stock, ids))
    assert any("conv" in op and "conv1d" not in op for op in traced)
    assert calls.total() == (2 if run is train else NEW_TOKENS)


@needs_forward
@pytest.mark.parametrize("name", ["lfm2", "lfm2_moe", "lfm3"])
def test_lfm_blocks_are_fused(name, pair, kernel, device, monkeypatch):
    fusions = []
    for function in ("causal_conv1d_fn", "causal_conv1d_update"):

        def record(*arguments, fuse, call=getattr(kernel, function), **options):  # noqa: B008
            fusions.append(fuse)
            return call(*arguments, fuse=fuse, **options)

        monkeypatch.setattr(kernel._functions, function, record)
    generate(pair(name)[1], tokens(device))
    assert fusions == [kernel.Gated()] * NEW_TOKENS


@needs_forward
@pytest.mark.parametrize("name", ["lfm2", "lfm3"])
def test_fusing_changes_no_bit(name, pair, device):
    """In bfloat16, which the fused GPU kernels serve."""
    stock, fused = (model.bfloat16() for model in pair(name))
    unfused = with_hub_layer(stock, "causal_conv1d_forward", device)
    chunks = tokens(device, length=40).split([2, 28, 1, 9], 1)
    torch.testing.assert_close(turns(fused, chunks), turns(unfused, chunks), rtol=0, atol=0)


@needs_forward
@pytest.mark.parametrize(
    ("name", "old", "new", "has_source"),
    [
        ("Lfm2ShortConv", "B * x", "B * x.tanh()", True),
        ("Lfm2ShortConv", "B * x", "B * x.tanh()", False),
        ("apply_mask_to_padding_states", "return hidden_states", "return 2 * hidden_states", True),
    ],
)
def test_an_unknown_lfm_block_gets_the_unfused_layer(
    name, old, new, has_source, kernel, device, calls, tmp_path
):
    stock, path = tiny_model("lfm2", device), tmp_path / "later.py"
    source = inspect.getsource(getattr(inspect.getmodule(stock), name)).replace(old, new)
    if has_source:
        path.write_text(source)
    exec(compile(source, path, "exec"), vars(inspect.getmodule(stock)))
    stock = type(stock)(stock.config).to(device)
    model = copy.deepcopy(stock)
    assert kernel.use_in(model) == {"model.layers.0.conv": ("causal_conv1d_forward",)}
    assert_match(train(model, tokens(device)), train(stock, tokens(device)))
    assert calls == {"forward": 1, "backward": 1}


@needs_forward
@gated_and_not
def test_the_hub_layer(name, device, calls):
    stock, ids = tiny_model(name, device), tokens(device)
    model = with_hub_layer(copy.deepcopy(stock), "causal_conv1d_forward", device)
    chunks = ids.split([2, 8, 1], 1)
    assert_match(train(model, ids), train(stock, ids))
    assert_match(turns(model, chunks), turns(stock, chunks))
    assert calls == {"forward": 3, "backward": 1, "update": 1}


@needs_forward
def test_a_second_turn_joins_nothing_and_stays_channel_last(kernel, device):
    conv1d = torch.nn.Conv1d(8, 8, 4, groups=8, device=device)
    _, cache = cache_keyword(tiny_model("lfm2", device))
    for _ in range(2):
        x = torch.randn(2, 16, 8, device=device).mT.requires_grad_()
        with Ops() as ops:
            out = kernel.layers.causal_conv1d_forward()(conv1d, x, cache, 0)
        assert "cat" not in ops.names
        assert out.mT.is_contiguous() and out._base is None
        assert torch.autograd.grad(out, x, torch.ones_like(out))[0].mT.is_contiguous()


@needs_forward
@pytest.mark.parametrize(("compiled", "lengths"), [(False, [6, 4, 1]), (True, [6, 5])])
def test_gradients_cross_turns(compiled, lengths, pair, device):
    def run(model):
        (keyword, cache), ids = cache_keyword(model), tokens(device)
        block, x = model.model.layers[0].conv, model.model.embed_tokens(ids)
        if compiled and model is not stock:
            torch.compiler.reset()
            block = torch.compile(block, fullgraph=True, backend="aot_eager")
        out = torch.cat([block(part, **{keyword: cache}) for part in x.split(lengths, 1)], 1)
        return {"out": out, **gradients(model, out)}

    stock, model = pair("lfm2")
    assert_match(run(model), run(stock))


@gated_and_not
def test_a_cache_that_records_its_past(name, pair, device):
    @torch.no_grad()
    def run(model):
        (keyword, cache), results = cache_keyword(model.eval()), {}
        cache.activate_past_recording(**keeps_recurrent_states)
        for turn, (length, rejected) in enumerate([(1, 0), (1, 0), (6, 3), (1, 1), (4, 0)]):
            results[turn] = model(tokens(device, length), **{keyword: cache}).logits
            cache.crop(-rejected)
        return results

    stock, model = pair(name)
    is_recent = hasattr(transformers.Cache, "get_recurrent_states_to_keep")
    keeps_recurrent_states = {"recurrent_states_to_keep": 3} if is_recent else {}
    assert_match(run(model), run(stock))


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
@gated_and_not
def test_generation_from_a_padded_batch(name, options, pair, device):
    (stock, model), ids = pair(name), tokens(device)
    mask = torch.ones_like(ids)
    mask[1, :9] = 0
    options = options | {"attention_mask": mask, "disable_compile": True}
    assert_match(generate(model, ids, **options), generate(stock, ids, **options))


def test_assisted_generation(pair, device, calls):
    (stock, model), ids = pair("lfm2"), tokens(device, length=4, rows=1).repeat(1, 3)
    assert_match(generate(model, ids, prompt_lookup_num_tokens=3), generate(stock, ids))
    assert calls.keys() == {"forward"}


def packed_batch(device, **options):
    samples = tokens("cpu", sum(LENGTHS), rows=1)[0].split(LENGTHS)
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": s} for s in samples])
    del batch["labels"]
    return {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()}


def one_at_a_time(model, ids):
    logits = torch.cat([model(part, use_cache=False).logits for part in ids.split(LENGTHS, 1)], 1)
    return {"logits": logits, **gradients(model, logits)}


@pytest.mark.parametrize(
    ("flash", "seq_idx", "start"), [*product([False, True], [False, True], [0, 2])]
)
def test_each_collated_sample_gets_its_own_logits(flash, seq_idx, start, pair, device):
    options = {"return_flash_attn_kwargs": flash, "return_seq_idx": seq_idx}
    batch = packed_batch(device, **options, position_ids_start=start)
    (stock, model), ids = pair("lfm2"), batch.pop("input_ids")
    assert_match(train(model, ids, **batch), one_at_a_time(stock, ids))


@needs_forward
@pytest.mark.parametrize("option", ["return_flash_attn_kwargs", "return_seq_idx"])
def test_boundaries_without_position_ids(option, pair, device):
    batch = packed_batch(device, return_position_ids=False, **{option: True})
    (stock, model), ids = pair("lfm2"), batch.pop("input_ids")
    for each in (stock, model):  # Only position_ids would cut the attention.
        del each.model.layers[1]
    assert_match(train(model, ids, **batch), one_at_a_time(stock, ids))


@needs_forward
@pytest.mark.parametrize("keyword", ["seq_idx", "cu_seq_lens_q"])
def test_a_cache_continues_into_the_first_packed_sequence(keyword, kernel, device):
    conv1d = torch.nn.Conv1d(1, 1, 3, bias=False, device=device)
    conv1d.weight.data = torch.tensor([[[100.0, 10, 1]]], device=device)
    _, cache = cache_keyword(tiny_model("lfm2", device))
    layer, x = (
        kernel.layers.causal_conv1d_forward(),
        torch.arange(1.0, 6, device=device)[None, None],
    )
    boundaries = [[0, 0, 1, 1, 1]] if keyword == "seq_idx" else [0, 2, 5]
    layer(conv1d, x, cache, 0)
    out = layer(conv1d, x, cache, 0, **{keyword: torch.tensor(boundaries, device=device)})
    assert out.flatten().tolist() == [451, 512, 3, 34, 345]


@pytest.mark.parametrize("reentrant", [False, True])
def test_boundaries_survive_checkpointing(reentrant, pair, device):
    (stock, model), batch = pair("lfm2"), packed_batch(device)
    want = one_at_a_time(stock, batch["input_ids"])
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    logits = model(**batch).logits  # Checkpointing turns the default cache off.
    model(tokens(device), position_ids=tokens(device))  # Other boundaries, before the backward.
    logits.sin().sum().backward()
    assert_match({"logits": logits} | {n: p.grad for n, p in model.named_parameters()}, want)


def test_boundaries_compile_whole(pair, device):
    """A host sync would break the graph."""
    (stock, model), batch = pair("lfm2"), packed_batch(device)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    ids = batch.pop("input_ids")
    assert_match(train(model, ids, **batch), one_at_a_time(stock, ids))


def test_positional_ids_that_rows_share(pair, device):
    (stock, model), batch = pair("lfm2"), packed_batch(device)
    ids = tokens(device, sum(LENGTHS), rows=3)
    hidden = model.model(ids, None, batch["position_ids"], use_cache=False)[0]
    assert_match({"logits": model.lm_head(hidden)}, {"logits": one_at_a_time(stock, ids)["logits"]})


@gated_and_not
def test_padded_cached_and_unpacked_calls_keep_their_results(name, pair, device):
    (stock, model), ids = pair(name), tokens(device)
    steps = torch.arange(11, device=device).expand(2, -1)
    mask = (steps >= torch.tensor([[0], [4]], device=device)).long()
    for options in (
        {"position_ids": steps + 5},
        {"position_ids": steps % 4, "attention_mask": mask},
        {"position_ids": steps % 4, "use_cache": True},
        {"position_ids": steps % 4, "use_cache": None},
    ):
        with torch.no_grad():
            got, want = (each(ids, **{"use_cache": False} | options)[0] for each in (model, stock))
        assert_match({"logits": got}, {"logits": want})


def test_only_the_text_row_of_multimodal_ids_cuts(pair, device):
    (stock, model), ids = pair("qwen3_5"), tokens(device)
    steps = torch.arange(11, device=device).expand(2, -1)
    packed, grid = steps % 4, steps // 3

    def logits(model, *rows):
        positions = torch.stack(rows).squeeze(0)
        return {"logits": model(ids, position_ids=positions, use_cache=False).logits}

    for rows in ([grid] * 3, [steps, grid, grid, grid]):
        assert_match(logits(model, *rows), logits(stock, *rows))
    assert_match(logits(model, *[packed] * 4), logits(model, packed))
    assert not torch.allclose(logits(model, packed)["logits"], logits(stock, packed)["logits"])


def test_the_examples_in_the_docs(device, install, calls):
    tiny_model("lfm2", device)
    install()
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    with torch.device(device):
        exec("".join(each for each in examples if "from transformers" in each), {})
    assert calls == {"forward": 3}
