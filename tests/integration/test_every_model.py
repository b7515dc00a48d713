"""`use_in` on every model of transformers that calls the convolution, against the stock model."""

import pytest
import torch
from model_inputs import NEW_TOKENS, marks_for, tokens
from model_runs import assert_match, generate, one_at_a_time, train, turns, with_gradients
from tiny_models import EVERY_MODEL, MULTIMODAL
from torch.nn.functional import pad

LANGUAGE_MODELS = [name for name in EVERY_MODEL if name != "liquid_codec"]


def test_the_search_finds_the_models():
    assert {"lfm2", "mamba2", "qwen3_5"} <= set(LANGUAGE_MODELS) and len(LANGUAGE_MODELS) >= 27


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_results_and_calls(name, pair, device, kernel, calls):
    (stock, model), inputs = pair(name), tokens(device)
    if not model.can_generate():
        inputs = torch.randn(2, model.quantizer_out_proj.in_features, 11, device=device)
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


def ways_to_mark(marks, is_multimodal):
    """Yields keywords, and the numbers of padding tokens before and after the samples."""
    positions, ids = marks["position_ids"], marks["seq_idx"]
    yield marks | {"attention_mask": torch.ones_like(ids)}, (0, 0)
    yield {"position_ids": positions, "use_cache": False}, (0, 0)
    for name, mark in marks.items():
        yield {name: mark}, (0, 0)
    for rows in (3, 4) if is_multimodal else ():
        yield {"position_ids": positions.expand(rows, -1, -1)}, (0, 0)

    mask = pad(torch.ones_like(ids), (2, 3))
    yield {"position_ids": pad(positions, (2, 3)), "attention_mask": mask}, (2, 3)
    ids = pad(ids + 1, (0, 2))  # As LlamaFactory builds its mask.
    sees = ((ids[:, :, None] == ids[:, None]) & (ids[:, None] > 0)).tril()
    mask = torch.where(sees, 0, torch.finfo(torch.float32).min)[:, None]
    yield {"position_ids": pad(positions, (0, 2)), "attention_mask": mask}, (0, 2)


@pytest.mark.parametrize("name", [*LANGUAGE_MODELS, *(f"multimodal {each}" for each in MULTIMODAL)])
def test_each_packed_sample_gets_what_it_gets_alone(name, pair, ids, marks):
    stock, model = pair(name)
    want = one_at_a_time(stock.train(), ids)
    leaky = stock(ids, use_cache=False).logits
    assert (leaky - want["logits"]).abs().max() > 0.01 * leaky.abs().max(), "a leak wouldn't show"

    ways = ways_to_mark(marks, is_multimodal="qwen3_5" in name or "qwen4" in name)
    for index, (keywords, (before, after)) in enumerate(ways):
        logits = model.train(index % 2 == 0)(input_ids=pad(ids, (before, after)), **keywords).logits
        assert_match(with_gradients(model, logits[:, before:][:, : ids.shape[1]]), want)


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_packed_rows_with_the_marks_of_trl(name, pair, device):
    lengths, ids = [4, 3, 2, 5], tokens(device, 7)
    (stock, model), marks = pair(name), marks_for(lengths, device, rows=2)
    offsets = marks.pop("cu_seqlens")
    marks["cu_seq_lens_q"] = torch.cat([offsets, offsets[-1:].repeat(3)])
    if name.startswith(("qwen4", "glm5")):
        with pytest.raises(ValueError, match="only in one row: flatten the batch"):
            model(ids, **marks)
    else:
        assert_match(train(model, ids, **marks), one_at_a_time(stock.train(), ids, lengths))
