"""Runs the Python examples of each page, in order and in one namespace."""

import re
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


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


def pytest_generate_tests(metafunc):
    """The hub's copy of this folder lies outside the repository, and has no pages."""
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if (ROOT / "build.toml").exists() else []
    metafunc.parametrize("page", sorted(filter(examples, pages)), ids=lambda page: page.name)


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
