"""The manual: its Python examples, which run in order and in one namespace, and its speeds."""

import re
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
# The hub's copy of this folder lies outside the repository, and has no pages.
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if (ROOT / "build.toml").exists() else []


def examples(page):
    """Each is padded to its line in the page, so that a traceback points there."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(1)) + textwrap.dedent(match[1])
        for match in re.finditer(r"```python\n(.*?)```", text, re.DOTALL)
        if not re.search("from (transformers|trl)", match[1])  # tests/integration runs those.
    ]


def needs_a_gpu(example):
    return re.search(r"""["']cuda["':]|\.cuda\(""", example) and "is_available" not in example


@pytest.mark.parametrize("page", sorted(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples(install, page, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    install()
    torch.manual_seed(0)
    namespace, every = {"__name__": "__main__"}, examples(page)
    possible = [each for each in every if torch.cuda.is_available() or not needs_a_gpu(each)]
    for example in possible:
        exec(compile(example, page, "exec"), namespace)
    if possible != every:
        pytest.skip("ran all but the examples that need a GPU")


def test_the_stated_speeds_are_those_of_the_stored_runs():
    """If not, run `python -m benchmarks --pages`."""
    pages = pytest.importorskip("benchmarks.pages", reason="the hub's copy has no benchmarks")
    for page in pages.PAGES:
        assert "<!-- benchmarks: " in (text := page.read_text(encoding="utf-8")), page
        assert text == pages.current_text(text), page
    assert pages.chart_digest().encode() in pages.CHART.read_bytes()
