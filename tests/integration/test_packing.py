"""Packed batches after `use_in`: each way of keeping samples apart, and what raises."""

import sys
from pathlib import Path

import kernels
import pytest
import torch
import transformers
from model_inputs import LENGTHS, marks_for, tokens
from model_runs import assert_match, generate, one_at_a_time, train, with_gradients
from tiny_models import IMAGE_TOKEN, new_model, with_layers
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import pad


def with_a_scan_that_takes_marks(model, device):
    """As fla's and mamba_ssm's do. Returns the shape of each call's batch, filled as they run."""
    shapes = []

    def by_sample(scan, offsets, *tensors, **options):
        shapes.append(tensors[0].shape[:2])
        parts = [each.tensor_split(offsets[1:-1].tolist(), 1) for each in tensors]
        return [scan(*sample, **options) for sample in zip(*parts, strict=True)]

    class DeltaRule(torch.nn.Module):
        def forward(self, q, k, v, g, beta, size=64, state=None, final=False, norm=False, **kwargs):
            options = {"use_qk_l2norm_in_kernel": True}
            outs = by_sample(plain(self), kwargs["cu_seqlens"], q, k, v, g, beta, **options)
            return torch.cat([out for out, _ in outs], 1), None

    class Mamba2(torch.nn.Module):
        def forward(self, x, dt, A, B, C, chunk_size, D, dt_bias, initial_states, dt_softplus,
                    dt_limit, return_final_states, **kwargs):  # fmt: skip
            def scan(x, dt, B, C):
                return plain(self)(x, dt, A, B, C, chunk_size, D, dt_bias, dt_softplus=dt_softplus)

            starts = pad(kwargs["seq_idx"].diff() != 0, (1, 0), value=True).flatten()
            flat = [each.flatten(0, 1)[None] for each in (x, dt, B, C)]
            outs = by_sample(scan, pad(starts.nonzero()[:, 0], (0, 1)), *flat)
            return torch.cat(outs, 1).view_as(x)

    def plain(layer):
        """transformers' own function."""
        return type(layer)().forward

    layers = {"chunk_gated_delta_rule": DeltaRule, "chunk_kda": DeltaRule}
    with_layers(model, device, **layers, mamba_chunk_scan_combined=Mamba2)
    return shapes


@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear", "bamba"])
def test_a_scan_that_takes_marks_gets_its_own(name, pair, device):
    models, lengths, ids = pair(name), [4, 3, 2, 5], tokens(device, 7)
    shapes = with_a_scan_that_takes_marks(model := models.model, device)
    positions, _, offsets, _ = marks_for(lengths, device, rows=2).values()
    logits = model.eval()(ids, position_ids=positions).logits  # Training would fuse Mamba2's scan.
    models.assert_apart(logits, ids, lengths)
    flash = {"position_ids": positions, "use_cache": False, "max_length_q": 5, "max_length_k": 5}
    flash |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    assert torch.equal(model(ids, **flash).logits, logits)
    assert shapes == [(1, 14)] * 2
    for kept in ([0, 1, 3, 4], [0, 1, 2, 3]):  # The other marks still end each row.
        got = model(ids, **flash | {"cu_seq_lens_q": offsets[kept]}).logits
        assert torch.equal(got, logits)


def test_positional_ids_that_rows_share_and_that_start_past_0(pair, positions, device):
    models, ids = pair("lfm2"), tokens(device, sum(LENGTHS), rows=3)
    hidden = models.model.model.forward(ids, None, positions + 2)[0]
    models.assert_apart(models.model.lm_head(hidden), ids, LENGTHS * 3)


def test_ids_that_run_on_beside_another_mark(pair, ids, marks):
    models, steps = pair("lfm2"), torch.ones_like(ids).cumsum(1) - 1
    out = models.model(ids, position_ids=steps, seq_idx=marks["seq_idx"], use_cache=False)
    models.assert_apart(out.logits, ids)


@pytest.mark.parametrize("mark", [[[0, 1, 2, 0, 0, 0, 1]], [0, 5, 7], [0, 3, 5]], ids=str)
def test_padding_between_samples(mark, pair, device):
    """FlashAttention's offsets, the last here, skip the padding."""
    models, ids = pair("qwen3_5"), tokens(device, 7, rows=1)
    mask, mark = ids.new_tensor([[1, 1, 1, 0, 0, 1, 1]]), ids.new_tensor(mark)
    keywords = {"position_ids" if mark.dim() == 2 else "cu_seq_lens_q": mark}
    logits = models.model(ids, attention_mask=mask, **keywords).logits
    models.assert_apart(logits[:, mask[0] == 1], ids[:, mask[0] == 1], [3, 2])


@pytest.mark.parametrize("mark", ["seq_idx", "three rows", "four rows"])
def test_samples_with_images(mark, pair, device):
    (stock, model), texts = (models := pair("multimodal qwen3_5")), tokens(device, 9)
    texts[0, 1:7] = texts[1, :6] = IMAGE_TOKEN
    pixels, grids = torch.randn(2, 24, 24, device=device), texts.new_tensor([[1, 4, 6], [1, 6, 4]])

    def inputs(ids, pixels, grids):
        images = {"pixel_values": pixels, "image_grid_thw": grids}
        return {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_TOKEN).int(), **images}

    samples = [inputs(texts[[i]], pixels[i], grids[[i]]) for i in range(2)]
    alone = torch.cat([stock(**sample).logits for sample in samples], 1)
    assert_match(model(**samples[1]).logits, alone[:, 9:])
    models.assert_same(generate, samples[0].pop("input_ids"), **samples[0])

    marks = marks_for([9, 9], device)
    rows = stock.model.get_rope_index(texts, texts == IMAGE_TOKEN, grids)[0].view(3, 1, 18)
    keywords = {
        "seq_idx": {"seq_idx": marks["seq_idx"]},
        "three rows": {"position_ids": rows},
        "four rows": {"position_ids": torch.cat([marks["position_ids"][None], rows])},
    }[mark]
    logits = model(**inputs(texts.view(1, -1), pixels.flatten(0, 1), grids), **keywords).logits
    assert_match(with_gradients(model, logits), with_gradients(stock, alone))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "mamba", "jamba"])
def test_checkpointing(name, reentrant, pair, ids, positions):
    stock, model = pair(name)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    logits = model(ids, position_ids=positions).logits
    model(ids, position_ids=positions.flip(1) % 2)  # Other boundaries, before the backward.
    logits.sin().sum().backward()
    got = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_match(got | {"logits": logits}, one_at_a_time(stock, ids))


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5", "multimodal inkling"])
@torch.no_grad()
def test_unpacked_calls_keep_their_results_and_their_cache(name, pair, device):
    (stock, model), ids = pair(name), tokens(device)
    steps = torch.arange(11, device=device).expand(2, -1)
    mask = (steps >= torch.tensor([[0], [4]], device=device)).long()
    holed = mask * (steps != 7)
    for options in (
        {"position_ids": steps + 5},
        {"position_ids": steps * 2, "use_cache": True},
        {"position_ids": (mask.cumsum(1) - 1) * mask, "attention_mask": mask},
        {"position_ids": (holed.cumsum(1) - 1) * holed, "attention_mask": holed},
        {"position_ids": steps * mask.flip(1), "attention_mask": mask.flip(1)},
        {"position_ids": steps, "attention_mask": torch.ones(2, 1, 11, 11, device=device).bool()},
    ):
        got, want = (each(ids, **options) for each in (model, stock))
        # A GPU's attention gives anything at left padding, which sees no token.
        assert_match(got.logits[mask == 1], want.logits[mask == 1])
        assert type(got.cache) is type(want.cache)
    assert_match(model(ids, **marks_for([11, 11], device, rows=2)).logits, stock(ids).logits)


def test_what_cannot_be_right_raises(pair, ids, marks, positions, device):
    model, length = pair("lfm2")[1], ids.shape[1]
    tree, steps = positions.clone(), torch.arange(length, device=device)[None]
    tree[:, -2:] = 3
    everything = torch.ones(1, 1, length, length, dtype=torch.bool, device=device)
    for keywords, message in [
        ({"use_cache": True}, "pass neither a cache nor use_cache=True"),
        ({"cache": transformers.DynamicCache(config=model.config)}, "pass neither a cache"),
        ({"position_ids": tree}, "position_ids that go down must start a sample"),
        ({"position_ids": tree, "use_cache": False}, "position_ids that go down"),
        ({"attention_mask": everything}, "attention_mask must be 2-D or causal in each sample"),
        (marks | {"attention_mask": steps != 2, "position_ids": None}, "padding inside"),
        ({"seq_idx": marks["seq_idx"][:, 1:]}, r"seq_idx must have shape \(1, 17\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            model(ids, **{"position_ids": positions} | keywords)
    if device == "cpu":  # A GPU asserts.
        with pytest.raises(ValueError, match="cu_seqlens must start at 0"):
            model(ids, cu_seqlens=marks["cu_seqlens"][1:])


def test_inkling_past_the_length_where_it_scales_attention(pair, ids, marks):
    with pytest.raises(ValueError, match="pack rows of at most 16 tokens"):
        pair("inkling", log_scaling_n_floor=16).model(ids, **marks)


def test_an_unknown_model_runs_only_unpacked(pair, ids, positions):
    class Later(transformers.Lfm2Model):
        def forward(self, input_ids, position_ids=None):
            return super().forward(input_ids, position_ids=position_ids)[0].cumsum(1)

    stock, model = pair(Later(pair("lfm2").stock.config))
    assert_match(model(ids, torch.ones_like(ids).cumsum(1)), stock(ids))
    with pytest.raises(ValueError, match="doesn't know how this version of Later mixes tokens"):
        model(ids, positions)


def test_a_model_that_leaks_in_an_older_transformers(kernel, pair, ids, marks, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.27.0")
    models = kernel._transformers.models
    monkeypatch.setattr(models, "_subclass", models._subclass.__wrapped__)  # Without its cache.
    with pytest.raises(ValueError, match="this version of GraniteMoeHybridModel"):
        pair("granitemoehybrid").model(ids, **marks)


def test_a_layer_that_hands_down_less(pair, ids, positions, monkeypatch):
    models, handed = pair("lfm2"), ["attention_mask"]
    cls = type(models.model.model.layers[0])
    stock_forward = cls.forward

    def forward(self, x, **kwargs):
        names = kwargs if self.is_attention_layer else handed
        return stock_forward(self, x, **{name: kwargs[name] for name in names})

    monkeypatch.setattr(cls, "forward", forward)
    models.assert_apart(models.model(ids, position_ids=positions, use_cache=False).logits, ids)
    handed.clear()
    with pytest.raises(ValueError, match="boundaries of a packed batch don't reach Lfm2ShortConv"):
        models.model(ids, position_ids=positions)


@pytest.mark.parametrize("names", ["position_ids", "position_ids seq_idx cu_seq_lens_q"])
def test_a_model_without_a_scan_compiles_whole(names, pair, ids, marks):
    models, keywords = pair("lfm2"), {name: marks[name] for name in names.split()}
    models.model.compile(backend="aot_eager", fullgraph=True)
    models.assert_apart(models.model(ids, **keywords, use_cache=False).logits, ids)


@pytest.mark.parametrize("name", ["lfm2", "mamba2"])
def test_a_compiled_model_with_default_settings(name, pair, ids, positions):
    (models := pair(name)).model.compile(backend="eager")
    models.assert_apart(models.model(ids, position_ids=positions).logits, ids)


def test_a_whole_graph_that_would_regroup(pair, ids, positions, device):
    (models := pair("mamba2")).model.compile(backend="aot_eager", fullgraph=True)
    models.assert_same(train, ids, position_ids=torch.ones_like(ids).cumsum(1))
    if device == "cpu":  # An assert would stop a GPU for good.
        with pytest.raises(RuntimeError, match="compile without fullgraph=True"):
            train(models.model, ids, position_ids=positions)


def run_rank(rank, store, build):
    model, ids, lengths = new_model("jamba"), tokens("cpu", 12), [[8, 3, 1], [12]]
    want = one_at_a_time(model, ids, lengths[0] + lengths[1])
    kernels.get_local_kernel(build).use_in(model)

    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    # A block's projection is a unit of its own, so an extra call on one rank would be unmatched.
    for name, module in reversed(list(model.named_modules())):
        if name.endswith("in_proj") or isinstance(module, transformers.GradientCheckpointingLayer):
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)

    positions = marks_for(lengths[rank], "cpu")["position_ids"]
    logits = model(ids[rank, None], position_ids=positions).logits
    (2 * logits.sin().sum()).backward()  # FSDP takes the mean over the ranks.
    got = {name: each.grad.full_tensor() for name, each in model.named_parameters()}
    assert_match(got | {"logits": logits}, want | {"logits": want["logits"][rank, None]})
    torch.distributed.destroy_process_group()


def test_fsdp2_on_ranks_with_different_numbers_of_samples(kernel, tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store", Path(kernel.__path__[0])), nprocs=2)
