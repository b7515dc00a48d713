"""What the tests do with a transformers model. Each run returns its results by name."""

import inspect

import torch
from transformers import DynamicCache

NEW_TOKENS = 4


def tokens(device, length=11, rows=2):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(3, 96, (rows, length), generator=generator).to(device)


def train(model, ids, **options):
    logits = model.train()(ids, **{"use_cache": False} | options)[0]
    return {"logits": logits, **gradients(model, logits)}


def gradients(model, logits):
    parameters = dict(model.named_parameters())
    values = torch.autograd.grad(
        logits.sin().sum(), list(parameters.values()), materialize_grads=True
    )
    return dict(zip(parameters, values, strict=True))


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


def cache_keyword(model):
    """A new cache, under the name that this version of the model gives it."""
    parameters = inspect.signature(model.forward).parameters
    name = next(n for n in ("cache", "cache_params", "past_key_values") if n in parameters)
    return name, DynamicCache(config=model.config)


@torch.no_grad()
def turns(model, inputs):
    """The results of each turn on one cache, and what that holds afterwards."""
    (keyword, cache), results = cache_keyword(model.eval()), {}
    for turn, ids in enumerate(inputs):
        results[f"turn {turn}"] = model(ids, use_cache=True, **{keyword: cache})[0]
        for index, layer in enumerate(cache.layers):
            held = getattr(layer, "conv_states", {}) | {
                "count": getattr(layer, "cumulative_length_linear", None)
            }
            results |= {(turn, index, k): v.clone() for k, v in held.items() if v is not None}
    return results


def assert_match(got, want):
    """Float32 rounding, grown by the layers after the convolution."""
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert got[name].shape == tensor.shape, name
        error, size = (got[name] - tensor).abs().max(), tensor.abs().max()
        assert error <= 2e-4 * size + 1e-6, f"{name} is off by {error}, in values up to {size}"


def convolutions(model, dilated=True):
    filters = [module for module in model.modules() if isinstance(module, torch.nn.Conv1d)]
    return sum(dilated or conv.dilation == (1,) for conv in filters if conv.groups > 1)


def compile_forward(model, backend):
    """Returns the names of the ops in the graphs, filled as they are traced."""
    traced = set()

    def record(graph, inputs):
        traced.update(str(node.target).partition(".")[2] for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend=record)
    return traced
