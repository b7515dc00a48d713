"""Runs the Python examples of each page, in order and in one namespace."""

import importlib.util
import re
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
OPTIONAL = ("transformers", "mamba_ssm", "fla")


def examples(page):
    """Each is padded to its line in the page, so that a traceback points there."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(1)) + textwrap.dedent(match[1])
        for match in re.finditer(r"```python\n(.*?)```", text, re.DOTALL)
    ]


def missing_for(example):
    imported = re.findall(r"^\s*(?:from|import) (\w+)", example, re.MULTILINE)
    missing = {name for name in imported if name in OPTIONAL and not importlib.util.find_spec(name)}
    needs_gpu = re.search(r"""["']cuda["':]|\.cuda\(""", example) and "is_available" not in example
    return missing | ({"a GPU"} if needs_gpu and not torch.cuda.is_available() else set())


PAGES = [page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if examples(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(install, page, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    install()
    torch.manual_seed(0)
    namespace, missing = {"__name__": "__main__"}, set()
    for example in examples(page):
        missing |= (needs := missing_for(example))
        if not needs:
            exec(compile(example, page, "exec"), namespace)
    if missing:
        pytest.skip(f"ran all but the examples that need {' or '.join(sorted(missing))}")
