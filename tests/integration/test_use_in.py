"""What `use_in` promises, and its hub layer."""

import contextlib
import copy
import functools
import inspect
import pickle
import sys
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers
from kernels import Mode
from model_inputs import LENGTHS, NEW_TOKENS, tokens
from model_runs import assert_match, generate, one_at_a_time, train, turns, with_gradients
from tiny_models import Repository, new_model, tiny_model, with_layers

gated_and_not = pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])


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
        assert len(model.model.layers[0]._forward_pre_hooks) == 1


def test_what_it_refuses(kernel, device, monkeypatch):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        kernel.use_in("LiquidAI/LFM2-350M")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.24.1")
    for name in ("lfm2", "zaya"):
        with pytest.raises(ValueError, match=r"needs transformers 5\.25 or later, got 5\.24\.1"):
            kernel.use_in(tiny_model(name, device))
    assert kernel.use_in(tiny_model("wav2vec2_bert", device))  # It takes no tokens.


def test_a_saved_model_loads_as_a_stock_one(pair, device, calls, tmp_path):
    stock, model = pair("lfm2")
    model.save_pretrained(tmp_path)
    loaded = type(stock).from_pretrained(tmp_path, use_kernels=False).to(device)
    assert_match(train(loaded, tokens(device)), train(stock, tokens(device)))
    assert not calls


@gated_and_not
def test_it_displaces_only_the_hubs_convolution(name, kernel, device, calls, monkeypatch, tmp_path):
    """`from_pretrained` kernelizes by default, and again at each `train()` and `eval()`."""

    class Convolution(torch.nn.Module):
        can_torch_compile = True

        def forward(self, hidden_states, weight, bias=None, activation=None, dilation=1, **kwargs):
            calls["hub"] += 1
            return hidden_states

    class Norm(torch.nn.Module):
        can_torch_compile = True

        def forward(self, hidden_states):
            calls["norm"] += 1
            return type(self).forward(self, hidden_states)

    stock, ids = tiny_model(name, device), tokens(device)
    norm = getattr(stock.model.layers[0], "ffn_norm" if name == "lfm2" else "input_layernorm")
    layers = {"causal_conv1d_fn": Convolution, norm.kernel_layer_name: Norm}
    mapping = {key: {device: Repository(layer)} for key, layer in layers.items()}
    monkeypatch.setattr("transformers.integrations.hub_kernels._KERNEL_MAPPING_CACHE", mapping)
    stock.save_pretrained(tmp_path)
    with torch.device(device):
        model = type(stock).from_pretrained(tmp_path)
    model(ids)
    assert calls.pop("hub") == 1 and calls.pop("norm")

    kernel.use_in(model)
    for run, mode in [(train, Mode.TRAINING), (generate, Mode.INFERENCE), (train, Mode.TRAINING)]:
        assert_match(run(model, ids), run(stock, ids))
        assert mode in model.kernels_mode and calls.pop("forward") == 1
        assert calls.pop("norm") and "hub" not in calls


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


@pytest.mark.parametrize("name", ["lfm2", "lfm2_moe", "lfm3"])
def test_lfm_blocks_are_fused(name, pair, kernel, device, monkeypatch):
    spy = mock.Mock(wraps=kernel)
    for function in ("causal_conv1d_fn", "causal_conv1d_update"):
        monkeypatch.setattr(kernel._functions, function, getattr(spy, function))
    generate(pair(name)[1], tokens(device))
    assert [call.kwargs["fuse"] for call in spy.mock_calls] == [kernel.Gated()] * NEW_TOKENS


@pytest.mark.parametrize("name", ["lfm2", "lfm3"])
def test_fusing_changes_no_bit(name, pair, kernel, device):
    """In bfloat16, which the fused GPU kernels serve."""
    stock, fused = (model.bfloat16() for model in pair(name))
    unfused = with_layers(stock, device, causal_conv1d_forward=kernel.layers.causal_conv1d_forward)
    chunks = tokens(device, length=40).split([2, 28, 1, 9], 1)
    torch.testing.assert_close(turns(fused, chunks), turns(unfused, chunks), rtol=0, atol=0)


def test_a_second_turn_joins_nothing_and_stays_channel_last(kernel, device):
    conv1d = torch.nn.Conv1d(8, 8, 4, groups=8, device=device)
    cache = transformers.DynamicCache(config=tiny_model("lfm2", device).config)
    for _ in range(2):
        x = torch.randn(2, 16, 8, device=device).mT.requires_grad_()
        with torch.profiler.profile() as profile:
            out = kernel.layers.causal_conv1d_forward()(conv1d, x, cache, 0)
        assert "aten::cat" not in {event.name for event in profile.events()}
        assert out.mT.is_contiguous() and out._base is None
        assert torch.autograd.grad(out, x, torch.ones_like(out))[0].mT.is_contiguous()


@pytest.mark.parametrize(("compiled", "lengths"), [(False, [6, 4, 1]), (True, [6, 5])])
def test_gradients_cross_turns(compiled, lengths, pair, device):
    def run(model):
        cache, ids = transformers.DynamicCache(config=model.config), tokens(device)
        block, x = model.model.layers[0].conv, model.model.embed_tokens(ids)
        if compiled and model is models.model:
            block = torch.compile(block, fullgraph=True, backend="aot_eager")
        out = torch.cat([block(part, cache=cache) for part in x.split(lengths, 1)], 1)
        return with_gradients(model, out)

    (models := pair("lfm2")).assert_same(run)


@gated_and_not
def test_a_cache_that_records_its_past(name, pair, device):
    @torch.no_grad()
    def run(model):
        cache, results = transformers.DynamicCache(config=model.eval().config), {}
        cache.activate_past_recording(recurrent_states_to_keep=3)
        for turn, (length, rejected) in enumerate([(1, 0), (1, 0), (6, 3), (1, 1), (4, 0)]):
            results[turn] = model(tokens(device, length), cache=cache).logits
            cache.crop(-rejected)
        return results

    pair(name).assert_same(run)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
@gated_and_not
def test_generation_from_a_padded_batch(name, options, pair, device):
    mask = torch.ones_like(ids := tokens(device))
    mask[1, :9] = 0
    pair(name).assert_same(generate, ids, attention_mask=mask, disable_compile=True, **options)


@pytest.mark.parametrize("keyword", ["seq_idx", "cu_seq_lens_q"])
def test_a_cache_continues_into_the_first_packed_sequence(keyword, kernel, device):
    conv1d = torch.nn.Conv1d(1, 1, 3, bias=False, device=device)
    conv1d.weight.data = torch.tensor([[[100.0, 10, 1]]], device=device)
    cache = transformers.DynamicCache(config=tiny_model("lfm2", device).config)
    layer, x = kernel.layers.causal_conv1d_forward(), torch.arange(1.0, 6).to(device)[None, None]
    boundaries = [[0, 0, 1, 1, 1]] if keyword == "seq_idx" else [0, 2, 5]
    layer(conv1d, x, cache, 0)
    out = layer(conv1d, x, cache, 0, **{keyword: torch.tensor(boundaries, device=device)})
    assert out.flatten().tolist() == [451, 512, 3, 34, 345]


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "mamba", "jamba"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_uses_the_kernel_and_its_own_weights(name, duplicate, pair, ids, positions, calls):
    stock, model = pair(name)
    twin, want = duplicate(model), one_at_a_time(stock, ids)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    assert not calls
    assert_match(train(twin, ids, position_ids=positions), want)
    assert calls["forward"] == calls["backward"] > 0


def test_a_new_hook_on_an_unpickled_model(pair, ids, positions, monkeypatch):
    (stock, model), seen = pair("mamba"), []
    (ours,) = model.backbone.layers[0]._forward_pre_hooks
    monkeypatch.setattr(torch.utils.hooks.RemovableHandle, "next_id", ours)  # As in a new process.
    model = pickle.loads(pickle.dumps(model))
    model.backbone.layers[0].register_forward_pre_hook(lambda layer, args: seen.append(None))
    assert_match(train(model, ids, position_ids=positions), one_at_a_time(stock, ids))
    assert len(seen) == 1 and len(model.backbone.layers[0]._forward_pre_hooks) == 2


@pytest.mark.parametrize("name", ["lfm2", "mamba"])
@torch.no_grad()
def test_offloaded_weights(name, kernel, ids, marks, device, calls):
    model = tiny_model(name, device).eval()
    want = torch.cat([model(sample).logits for sample in ids.split(LENGTHS, 1)], 1)
    accelerate.cpu_offload(model, execution_device=torch.device(device))
    kernel.use_in(model)
    assert_match(model(ids, seq_idx=marks["seq_idx"]).logits, want)
    assert calls["forward"]


@pytest.mark.parametrize(
    ("name", "old", "new", "is_fused"),
    [
        ("Lfm2ShortConv", "B * x", "(B * x)  # gated", True),
        ("apply_mask_to_padding_states", "Tunes out", "Hides", True),
        ("Lfm2ShortConv", "B * x", "B * x.tanh()", False),
        ("apply_mask_to_padding_states", "return hidden_states", "return 2 * hidden_states", False),
    ],
)
def test_a_later_lfm_block(name, old, new, is_fused, kernel, pair, device, monkeypatch, tmp_path):
    file, path = transformers.models.lfm2.modeling_lfm2, tmp_path / "later.py"
    source = inspect.getsource(getattr(file, name))
    assert old in source
    path.write_text(source.replace(old, new))
    block_class = type("Lfm2ShortConv", (file.Lfm2ShortConv,), {"__module__": file.__name__})
    monkeypatch.setattr(file, "Lfm2ShortConv", block_class)
    monkeypatch.setattr(file, name, None)
    exec(compile(path.read_text(), path, "exec"), vars(file))
    with contextlib.nullcontext() if is_fused else pytest.warns(RuntimeWarning, match="unfused"):
        models = pair(new_model("lfm2"))
    (replaced,) = kernel.use_in(models.model).values()
    assert replaced == ("Lfm2ShortConv.forward" if is_fused else "causal_conv1d_forward",)
    models.assert_same(train, tokens(device))


@gated_and_not
@pytest.mark.parametrize("is_patched_first", [False, True])
def test_a_trainers_patch_runs(name, is_patched_first, kernel, ids, positions, calls, monkeypatch):
    model, shapes = tiny_model(name, ids.device), []
    want = one_at_a_time(model, ids)
    cls = type(getattr(model.model.layers[0], "conv" if name == "lfm2" else "linear_attn"))
    stock_forward = cls.forward

    @functools.wraps(stock_forward)
    def forward(self, hidden_states, cache=None, attention_mask=None, **ignored):
        shapes.append(hidden_states.shape)
        return stock_forward(self, hidden_states, cache, attention_mask)

    steps = [lambda: kernel.use_in(model), lambda: monkeypatch.setattr(cls, "forward", forward)]
    for step in steps[:: -1 if is_patched_first else 1]:
        step()
    assert_match(train(model, ids, position_ids=positions), want)
    assert calls["forward"] == len(shapes) > 0


def test_a_block_that_a_hub_kernel_replaces(kernel, ids, marks, device, calls):
    """As Qwen3.5's is on GB10 and Strix Halo."""

    class Whole(torch.nn.Module):
        def forward(self, hidden_states, cache=None, attention_mask=None, **kwargs):
            return hidden_states

    model = with_layers(tiny_model("qwen3_5", device), device, Qwen3_5GatedDeltaNet=Whole)
    want = train(model, ids)
    assert kernel.use_in(model) == {}
    assert_match(train(model, ids, position_ids=torch.arange(sum(LENGTHS))[None].to(device)), want)
    with pytest.raises(ValueError, match=r"replaces whole blocks .* pass use_kernels=False"):
        model(ids, **marks)
    assert not calls


@pytest.mark.parametrize(("name", "conv"), [("lfm2", "conv.conv"), ("qwen3_5", "conv1d")])
def test_an_adapter_on_the_filter(name, conv, pair, device, calls):
    ids, model = tokens(device), pair(name)[1]
    rank = next(m.groups for m in model.modules() if isinstance(m, torch.nn.Conv1d))
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=[conv]))
    with pytest.raises(ValueError, match="modules_to_save"):
        adapted(ids)

    config = peft.LoraConfig(target_modules=["out_proj"], modules_to_save=[conv])
    adapted = peft.get_peft_model(pair(name)[1], config)
    adapted(ids).logits.sum().backward()
    saved = [p for path, p in adapted.named_parameters() if "modules_to_save" in path]
    assert saved and all(parameter.grad.any() for parameter in saved)
    assert calls == {"forward": 1, "backward": 1}


def test_the_pickles_of_each_release_load_and_give_the_same_results(check_released):
    check_released("models.pt", "pickles.py", "models")
