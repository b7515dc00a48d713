"""The package's design: its folders import one way, and every option takes the one path."""

import ast
import sys
from pathlib import Path

import pytest
import torch

from support.calls import POOL_NAMES, valid_call
from support.fusions import Gated, Residual, Split
from support.memory import Memory
from support.oracle import assert_same

# Each may import only those before it. The other modules come last.
LAYERS = ["_ops", "_core", "_fusions", "_backends", "_run"]


def test_folders_import_one_way(kernel):
    package = Path(kernel.__path__[0])
    for place, layer in enumerate(LAYERS[1:], 1):
        paths = [*package.glob(f"{layer}.py"), *package.glob(f"{layer}/**/*.py")]
        assert paths
        for path in paths:
            depth = len(path.relative_to(package).parts)
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.level == depth:
                    names = [node.module] if node.module else [each.name for each in node.names]
                    assert {name.partition(".")[0] for name in names} <= set(LAYERS[:place]), path


@pytest.mark.parametrize("fusion", [Gated(), Residual(), Split((4, 4))], ids=str)
def test_a_declined_update_asks_the_library_once(kernel, native, fusion, monkeypatch):
    arguments = valid_call(kernel, Memory(native.device), "update", fusion)
    update = arguments.function
    arguments["x"] = arguments["x"].float()  # No fused kernel has this type.
    arguments["out"] = update(**arguments)
    backend, asked, calls = kernel._backends.BACKENDS[arguments["x"].device], [], []
    op = backend._ops[kernel._core.calls.Update]
    monkeypatch.setitem(backend._ops, kernel._core.calls.Update, lambda *given: op(*given))

    def count(frame, event, _):
        if event == "call":
            (asked if frame.f_code.co_filename == __file__ else calls).append(frame.f_code.co_name)

    sys.setprofile(count)
    update(**arguments)
    sys.setprofile(None)
    assert len(asked) == 2  # for the fused call, and for the plain one inside it
    assert len(calls) <= 60, calls


@pytest.mark.parametrize("name", ["fn", *POOL_NAMES])
def test_a_fusion_in_python_alone_runs_on_every_backend(kernel, valid, name):
    class Doubled(kernel._core.fusion.Fusion):
        def _epilogue(self, skip, y):
            return [2 * y]

    def run(fuse):
        call = valid(name)
        if name != "fn":
            return [call(fuse=fuse)]
        out, _ = call(x=call["x"].requires_grad_(), fuse=fuse)
        return out, *torch.autograd.grad(out.sum(), call["x"])

    assert_same(run(Doubled()), [2 * want for want in run(None)])
