"""What the Hugging Face hub asks of a kernel's Python files."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "torch-ext/causal_conv1d"
FILES = sorted(PACKAGE.rglob("*.py"))
REGISTRATIONS = {"define", "impl", "custom_op", "register_fake", "register_autograd"}


def nodes(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_are_relative_or_of_torch_or_the_standard_library(path):
    allowed = {"torch", *sys.stdlib_module_names}
    if path.parent.name == "triton":  # which is imported on first use
        allowed.add("triton")
    for node in nodes(path):
        if isinstance(node, ast.Import):
            assert {alias.name.partition(".")[0] for alias in node.names} <= allowed
        if isinstance(node, ast.ImportFrom) and node.level == 0:
            assert node.module.partition(".")[0] in allowed


def test_registrations_name_their_op_through_the_prefix():
    names = [
        ast.unparse(node.args[0])
        for path in FILES
        for node in nodes(path)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in {f"torch.library.{name}" for name in REGISTRATIONS}
    ]
    assert names
    assert all(name.startswith("add_op_namespace_prefix(") for name in names)


def test_importing_needs_only_torch_and_touches_neither_gpu_nor_triton(kernel):
    script = f"""
import importlib.util, sys, torch
before = set(sys.modules)
spec = importlib.util.spec_from_file_location("loaded", {kernel.__file__!r})
sys.modules["loaded"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["loaded"])
assert not torch.cuda.is_initialized()
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}})
x, state = torch.ones(2, 1, 1, 2)
sys.modules["loaded"].causal_conv1d_fn(x, x[0])
sys.modules["loaded"].causal_conv1d_update(x, state, x[0])
assert "loaded._backends" in sys.modules and "loaded._backends.triton" not in sys.modules
"""
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(imported) - sys.stdlib_module_names <= {"loaded", "torch"}
