"""The fused path of Mamba in mamba_ssm 2.2.4, which calls `causal_conv1d_cuda`.

Its scan needs a GPU, so a product stands in for it. The rest is the library's own code.
"""

import importlib
import importlib.metadata
import sys
import types
from pathlib import Path

import pytest
import torch

from support import oracle
from support.oracle import assert_close

BATCH, LENGTH, INNER, STATE = 2, 21, 8, 4


@pytest.fixture
def library(install, monkeypatch):
    """The module of the fused path, imported without the library's models."""
    installed = next(importlib.metadata.distributions(name="mamba_ssm"), None)
    if not installed or installed.version != "2.2.4":
        pytest.skip("needs mamba_ssm 2.2.4")
    install()
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "torch-ext/pip")
    package = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
    monkeypatch.setitem(sys.modules, "mamba_ssm", package)
    monkeypatch.setitem(sys.modules, "selective_scan_cuda", types.ModuleType("selective_scan_cuda"))
    yield importlib.import_module("mamba_ssm.ops.selective_scan_interface")
    for name in [n for n in sys.modules if n.startswith(("mamba_ssm.", "causal_conv1d_cuda"))]:
        del sys.modules[name]


def test_mamba(library):
    def scan(x, delta, A, B, C, D, z, *_):
        return x, x, x * z

    def scan_backward(x, delta, A, B, C, D, z, delta_bias, dout, states, out, dz, *_):
        zeros = map(torch.zeros_like, (delta, A, B, C))
        return dout * z, *zeros, None, None, dz.copy_(dout * x), x * z

    vars(library.selective_scan_cuda).update(fwd=scan, bwd=scan_backward)
    shapes = (BATCH, 2 * INNER, LENGTH), (INNER, 4), (INNER,)
    xz, weight, bias = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    x_proj, delta_proj = torch.ones(1 + 2 * STATE, INNER), torch.ones(INNER, 1)
    others = x_proj, delta_proj, torch.eye(INNER), None, torch.ones(INNER, STATE)
    got = library.mamba_inner_fn(xz, weight[:, None], bias, *others)

    x, z = xz.double().chunk(2, 1)
    want = (oracle.conv(x, weight.double(), bias.double(), activation="silu")[0] * z).mT
    dout = torch.randn_like(got)
    assert_close(*([out, *torch.autograd.grad(out, leaves, dout)] for out in (got, want)))
