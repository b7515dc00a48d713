"""`use_in` on a depthwise `nn.Conv1d`, and on each transformers model that calls one."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from accelerate import hooks
from model_inputs import tokens
from model_runs import assert_match, generate, with_gradients
from tiny_models import DIRECT, GROUPED, config_of, tiny_model
from torch import nn
from torch.nn.utils import parametrizations, parametrize

# Their grouped filters are centred, strided or not depthwise. VibeVoice ASR's are the tokenizer's.
OTHERS = """cohere_asr_v2 convbert data2vec deberta_v2 fastspeech2_conformer granite_speech5 hubert
    higgs_audio_v2_tokenizer lasr mimi omniasr parakeet pocket_tts_audio_tokenizer pp_ocrv6_tiny_rec
    seamless_m4t sew sew_d speecht5 squeezebert unispeech unispeech_sat vibevoice_asr vits wav2vec2
    wav2vec2_conformer wavlm wavtokenizer xcodec"""


def depthwise(width=5, cls=nn.Conv1d, **options):
    return cls(8, 8, width, **{"groups": 8} | options)


def run(model, x, *others):
    leaves = {"x": x.detach().requires_grad_()} if x.is_floating_point() else {}
    out = model(leaves.get("x", x), *others)
    return with_gradients(model, out if torch.is_tensor(out) else out[0], **leaves)


@pytest.fixture
def x(device):
    return torch.randn(2, 8, 40, device=device)


def test_the_search_finds_no_new_model():
    assert GROUPED - {*OTHERS.split()} == DIRECT.keys()


@pytest.mark.parametrize("name", DIRECT)
def test_each_model(name, pair, kernel, device, calls):
    (stock, model), ones = pair(name), torch.ones(2, 40, device=device)
    features = torch.randn(2, 40, 112 if name == "fun_asr_nano" else 16, device=device)
    inputs = {
        "fun_asr_nano": [features, ones],
        "gemma3n": [features, ones == 0],
        "muse_spark": [features[..., 0]],
        "phi4_multimodal": [features, None],
        "qwen3_omni_moe": [tokens(device)[None]],
        "vibevoice_acoustic_tokenizer": [features[:, :1]],
    }.get(name, [tokens(device) if model.can_generate() else features])
    convs = {n: m for n, m in stock.named_modules() if isinstance(m, nn.Conv1d)}
    filters = [name for name, conv in convs.items() if 1 < conv.groups == conv.in_channels]
    assert kernel.use_in(model) == dict.fromkeys(filters, ("Conv1d._conv_forward",))
    assert_match(run(model.eval(), *inputs), run(stock.eval(), *inputs))
    assert calls["forward"] == len(filters) == calls["backward"]
    if model.can_generate():
        assert_match(generate(model, *inputs), generate(stock, *inputs))


@pytest.mark.parametrize("name", ["recurrent_gemma", "zaya", "audio tower", "added to LFM2"])
def test_a_packed_batch_raises(name, kernel, ids, marks, device):
    if name == "audio tower":
        text, audio = config_of(transformers.Gemma4TextConfig), tiny_model("gemma4", device).config
        config = transformers.Gemma4Config(text_config=text, audio_config=audio)
        model = transformers.Gemma4Model(config).to(device)
    else:
        model = tiny_model(name.replace("added to LFM2", "lfm2"), device)
        model.model.layers[0].canon = depthwise()
    mask = (torch.ones_like(ids).cumsum(1) > 3).long()
    padded = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}
    want = model.eval()(ids, **padded)[0][:, 3:]
    kernel.use_in(model)
    assert_match(model(ids, **padded)[0][:, 3:], want)
    for keyword, mark in marks.items():
        with pytest.raises(ValueError, match="mixes tokens: don't pack"):
            model(ids, **{keyword: mark})


UNPADDED = [{"width": 1}, {"width": 31, "bias": False}, {"padding": "valid", "dilation": 3}]
PADDED = [{"padding_mode": "reflect"}, {"padding": 4}, {"padding": 48, "dilation": 12}]


@pytest.mark.parametrize("options", UNPADDED + PADDED, ids=str)
def test_results_and_strides(options, pair, x, calls):
    stock, conv = pair(depthwise(**options))
    for each in (x, x.mT.contiguous().mT, x[:1, :, 2:33], x[:0]):
        got, want = run(conv, each), run(stock, each)
        torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4)
        assert got["logits"].is_contiguous()
    assert calls["forward"] == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast(dtype, pair, x, device, calls):
    stock, conv = pair(depthwise())
    with torch.autocast(device, torch.bfloat16):
        got, want = (run(each, x.to(dtype)) for each in (conv, stock))
    for name, tensor in want.items():
        torch.testing.assert_close(got[name], tensor, rtol=0, atol=0.03 * tensor.abs().max().item())
    assert calls["forward"] == 1


def test_other_modules_are_left_alone(kernel):
    own_forward = type("Own", (nn.Conv1d,), {"forward": lambda self, x: x @ self.weight})
    own_convolution = type("Own", (nn.Conv1d,), {"_conv_forward": lambda self, x, *_: x})
    options = [{"padding": 2}, {"padding": "same"}, {"padding": 4, "padding_mode": "circular"}]
    options += [{"stride": 2}, {"groups": 4}, {"width": 257}, {"dilation": 257}]
    options += [{"cls": cls} for cls in (own_forward, own_convolution, nn.ConvTranspose1d)]
    others = nn.Conv1d(4, 8, 3, groups=4), nn.LazyConv1d(1, 3), kernel.CausalConv1d(8)
    with pytest.raises(ValueError, match="model has nothing to replace: no module of this Seq"):
        kernel.use_in(nn.Sequential(*(depthwise(**each) for each in options), *others))


def test_other_calls_are_left_to_pytorch(pair, kernel, x, calls):
    stock, conv = pair(depthwise(9))
    assert torch.equal(conv(x[0]), stock(x[0]))
    assert torch.equal(torch.vmap(conv)(x[None]), torch.vmap(stock)(x[None]))
    assert "aten.conv1d" in torch.export.export(conv, (x,)).graph_module.code
    with pytest.raises(RuntimeError, match="Kernel size can't be greater than actual input size"):
        conv(x[..., :8])
    if x.is_cpu and torch.backends.mkldnn.is_available():
        torch.no_grad()(conv)(x.repeat(1, 1, 128))
    with kernel._backends.forced("pytorch"):
        assert torch.equal(conv(x), stock(x))
    for to in (torch.float64, "meta"):
        torch.testing.assert_close(*(copy.deepcopy(m).to(to)(x.to(to)) for m in (conv, stock)))
    conv.padding = stock.padding = (3,)
    assert torch.equal(conv(x), stock(x)) and not calls


LORA = peft.LoraConfig(r=8, target_modules="0", init_lora_weights=False)
CHANGES = {
    "hook": lambda model: model[0].register_forward_hook(lambda _, args, out: 2 * out),
    "weight norm": lambda model: parametrizations.weight_norm(model[0]),
    "weight norm, removed": lambda model: parametrize.remove_parametrizations(model[1], "weight"),
    "LoRA": lambda model: peft.inject_adapter_in_model(LORA, model),
    "device hook": lambda model: hooks.add_hook_to_module(model[0], hooks.ModelHook()),
}


@pytest.mark.parametrize("is_changed_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_it_lives_with(change, is_changed_first, kernel, x, device, calls):
    def build(*steps):
        torch.manual_seed(0)
        model = nn.Sequential(depthwise(), parametrizations.weight_norm(depthwise())).to(device)
        for step in steps[:: -1 if is_changed_first else 1]:
            step(model)
        return model

    stock, model = build(CHANGES[change]), build(kernel.use_in, CHANGES[change])
    assert model.state_dict().keys() == stock.state_dict().keys()
    assert_match(run(model, x), run(stock, x))
    assert calls["forward"] >= 2


compiled = torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("make", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), compiled])
def test_a_copy_uses_the_kernel(make, padding, pair, x, calls):
    stock, conv = pair(depthwise(padding=padding))
    twin = make(conv)
    if make is not compiled:
        conv.padding = (1,)
    for each in (x, x[..., :9].contiguous()):
        torch.testing.assert_close(*(list(run(m, each).values()) for m in (twin, stock)))
    assert calls["forward"] == 2
