"""Checks the installed `causal_conv1d` against what a release's pip package pickled.

    python pickles.py modules                # each `CausalConv1d`, and an `nn.Conv1d`
    python pickles.py models                 # transformers' models after `use_in`
    python pickles.py modules --save COMMIT  # at a new release, under the oldest supported torch

Each file holds modules with their inputs, and the results that the release gave for them.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import causal_conv1d as package


def modules():
    fusions = None, package.Gated(), package.Residual(), package.Split((4, 4), l2norm=(2, None))
    for fuse in fusions:
        conv = package.CausalConv1d(8, 3, activation="silu", dilation=2, fuse=fuse)
        x = torch.randn(2, 6, 24 if fuse == package.Gated() else 8)
        yield conv, {"x": x, "state": conv.new_state(2).normal_()}
    yield package.CausalConv1d(8, bias=False), {"x": torch.randn(6, 8)}
    package.use_in(conv := torch.nn.Conv1d(8, 8, 3, groups=8))
    yield conv, {"input": torch.randn(2, 8, 6)}


def models():
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 8, "initializer_range": 0.5, "use_cache": False}
    lfm2 = transformers.Lfm2Config(
        **sizes,
        num_hidden_layers=2,
        layer_types=["conv", "full_attention"],
        intermediate_size=8,
        block_auto_adjust_ff_dim=False,
        num_attention_heads=1,
        num_key_value_heads=1,
    )
    mamba2 = transformers.Mamba2Config(
        **sizes, num_hidden_layers=1, num_heads=2, head_dim=8, state_size=4, n_groups=1
    )
    packed = {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1]])}
    for config, keywords in ((lfm2, packed), (mamba2, {})):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        package.use_in(model)
        yield model, {"input_ids": torch.randint(8, (1, 6)), "return_dict": False, **keywords}


class WatchOps(TorchDispatchMode):
    has_seen_ours = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.has_seen_ours |= op.namespace == "causal_conv1d"
        return op(*args, **(kwargs or {}))


@torch.no_grad()
def results_of(module, inputs):
    """The outputs, and the inputs as the call leaves them."""
    inputs = copy.deepcopy(inputs)
    with WatchOps() as watch:
        outputs = module(**inputs)
    assert watch.has_seen_ours
    return outputs, inputs


@torch.no_grad()
def assert_keeps_samples_apart(model):
    """As a model does after today's `use_in`, with the default cache."""
    model.config.use_cache, ids = True, torch.arange(1, 7)[None]
    packed = model(ids, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1]])).logits
    torch.testing.assert_close(packed[:, 4:], model(ids[:, 4:]).logits)


if __name__ == "__main__":
    kinds = {"modules": modules, "models": models}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--save", metavar="COMMIT")
    arguments, released = parser.parse_args(), Path(__file__).parent
    if arguments.save:
        torch.manual_seed(0)
        cases = [(*case, results_of(*case)) for case in kinds[arguments.kind]()]
        torch.save(cases, released / arguments.save / f"{arguments.kind}.pt")
    for path in released.glob(f"*/{arguments.kind}.pt"):
        for module, inputs, want in torch.load(path, weights_only=False):
            torch.testing.assert_close(results_of(module, inputs), want)
            if arguments.kind == "models":
                assert_keeps_samples_apart(module)
        print(f"{path.parent.name}/{path.name}")
