"""What the tests do with a transformers model. Each run returns its results by name."""

from typing import NamedTuple

import torch
from model_inputs import LENGTHS, NEW_TOKENS
from transformers import DynamicCache


def train(model, ids, **options):
    return with_gradients(model, model.train()(ids, **{"use_cache": False} | options)[0])


def with_gradients(model, logits, **inputs):
    leaves = {name: each for name, each in model.named_parameters() if each.requires_grad} | inputs
    values = torch.autograd.grad(logits.sin().sum(), [*leaves.values()], materialize_grads=True)
    return {"logits": logits, **dict(zip(leaves, values, strict=True))}


def one_at_a_time(model, ids, lengths=LENGTHS):
    samples = ids.reshape(1, -1).split(lengths, 1)
    logits = torch.cat([model(sample, use_cache=False).logits for sample in samples], 1)
    return with_gradients(model, logits.unflatten(1, ids.shape)[0])


def generate(model, ids, **options):
    result = model.eval().generate(
        ids,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    return {"tokens": result.sequences, "logits": torch.stack(result.logits)}


@torch.no_grad()
def turns(model, inputs):
    """The results of each turn on one cache, and what that holds afterwards."""
    cache, results = DynamicCache(config=model.eval().config), {}
    for turn, ids in enumerate(inputs):
        results[f"turn {turn}"] = model(ids, use_cache=True, cache=cache)[0]
        for index, layer in enumerate(cache.layers):
            held = getattr(layer, "conv_states", {}) | {
                "count": getattr(layer, "cumulative_length_linear", None)
            }
            results |= {(turn, index, k): v.clone() for k, v in held.items() if v is not None}
    return results


def assert_match(got, want):
    """Float32 rounding, grown by the layers after the convolution. Each is a tensor or a dict."""
    got, want = ({"out": each} if torch.is_tensor(each) else each for each in (got, want))
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert got[name].shape == tensor.shape, name
        error, size = (got[name] - tensor).abs().max(), tensor.abs().max()
        assert error <= 2e-4 * size + 1e-6, f"{name} is off by {error}, in values up to {size}"


class Pair(NamedTuple):
    stock: torch.nn.Module
    model: torch.nn.Module  # on this kernel

    def assert_same(self, run, *args, **kwargs):
        assert_match(run(self.model, *args, **kwargs), run(self.stock, *args, **kwargs))

    def assert_apart(self, logits, ids, lengths=LENGTHS):
        """`logits` and their gradients are those that the samples of `ids` get alone."""
        want = one_at_a_time(self.stock, ids, lengths)
        assert_match(with_gradients(self.model, logits), want)
