"""The benchmarks of `fuse` compare like with like. Their timing needs a GPU."""

import dataclasses
import functools
import importlib
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture
def load(kernel, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize(
    "name", ["gated-seq-idx", "residual", "split-packed", "split-mixed-vllm", "gated-decode-16"]
)
def test_the_contenders_agree(load, monkeypatch, name):
    compare, contenders = load("compare_fused"), load("fused_contenders")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    (block,) = (block for block in compare.SUITES["all"] if block.name == name)
    lengths = (5, 1, 6) if block.lengths else ()
    block = dataclasses.replace(block, length=min(block.length, 12), lengths=lengths)
    peers = contenders.ours_eager, contenders.ours_compiled, contenders.compiled
    for which in block.passes:
        inputs = compare.draw(block, which, "cpu")
        wanted = compare.results_of(contenders.fused(block), *inputs)
        assert not compare.agree([-each for each in wanted], wanted)
        for run in filter(None, (peer(block) for peer in peers)):
            assert compare.agree(compare.results_of(run, *inputs), wanted)


def test_fused_layers_match_unfused_ones(load, monkeypatch, capsys):
    """The script stops by itself if they differ."""
    pytest.importorskip("fla")
    sizes = ["--hidden", "128", "--batch", "2", "--length", "64", "--delta-rule", "naive"]
    monkeypatch.setattr(sys, "argv", ["compare_layers.py", *sizes])
    load("compare_layers").main()
    rows = [line.split(" | ")[:2] for line in capsys.readouterr().out.splitlines()[4:]]
    assert rows == [[name, which] for name in ("| lfm2", "| gdn") for which in ("forward", "step")]
