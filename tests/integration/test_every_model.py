"""`use_in` on every model of transformers that calls the convolution, against the stock model."""

import copy

import pytest
import torch
from model_runs import NEW_TOKENS, assert_match, generate, tokens, train, turns
from tiny_models import EVERY_MODEL, needs_forward, tiny_model

pytestmark = pytest.mark.usefixtures("nothing_else_installed")

# As docs/integration.md says.
PASS_NO_KEYWORDS = {"falcon_mamba", "inkling", "jamba", "mamba"}
# An older transformers has other names for their settings.
RENAMED = {"glm5_next", "qwen4_exp"}


def inputs_for(model, device, length=11, rows=2):
    if model.can_generate():
        return tokens(device, length, rows)
    return torch.randn(rows, model.quantizer_out_proj.in_features, length, device=device)


each_model = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_forward] * (name in RENAMED)) for name in EVERY_MODEL]
)


def test_the_search_finds_the_models():
    assert {"lfm2", "mamba2", "qwen3_5", *PASS_NO_KEYWORDS} <= set(EVERY_MODEL)


@each_model
def test_results_and_calls(name, device, kernel, calls):
    stock = tiny_model(name, device)
    model, inputs = copy.deepcopy(stock), inputs_for(stock, device)
    replaced = kernel.use_in(model)
    filters = [n for n, m in model.named_modules() if type(m) is torch.nn.Conv1d and m.groups > 1]
    assert list(replaced) == [each.rpartition(".")[0] for each in filters]
    assert model.state_dict().keys() == stock.state_dict().keys()

    visits = []  # A looped model runs a block more than once.
    for block in replaced:
        model.get_submodule(block).register_forward_hook(lambda *_: visits.append(None))

    def run_both(run, *arguments):
        calls.clear()
        want = run(stock, *arguments)
        assert not calls
        visits.clear()
        assert_match(run(model, *arguments), want)
        assert calls["forward"] + calls["update"] == len(visits) > 0

    run_both(train, inputs)
    assert calls == {"forward": len(visits), "backward": len(visits)}
    run_both(turns, inputs.split([2, 8, 1], -1))
    run_both(turns, inputs.split([9, 2], -1))
    if model.can_generate():
        run_both(generate, inputs)
        assert calls["update"] >= NEW_TOKENS - 1


@needs_forward
@each_model
def test_position_ids_reach_every_convolution(name, device, kernel, monkeypatch):
    model = tiny_model(name, device)
    kernel.use_in(model)
    seen, convolve = [], kernel._functions.causal_conv1d_fn

    def record(x, weight, bias, seq_idx, *arguments, **options):
        seen.append(None if seq_idx is None else seq_idx.tolist())
        return convolve(x, weight, bias, seq_idx, *arguments, **options)

    monkeypatch.setattr(kernel._functions, "causal_conv1d_fn", record)
    inputs = inputs_for(model, device, length=6, rows=1)
    steps = getattr(model.config, "upsampling_factor", 1)
    seq_idx = [0] * 2 * steps + [1] * 4 * steps
    positions = torch.tensor([[*range(2 * steps), *range(4 * steps)]], device=device)
    model(inputs, position_ids=positions, use_cache=False)
    assert seen and seen == [None if name in PASS_NO_KEYWORDS else [seq_idx]] * len(seen)
