"""The fused paths of mamba_ssm 2.2.4, which call `causal_conv1d_cuda`.

Its scans need a GPU, so a product stands in for each. The rest is the library's own code.
"""

import importlib
import importlib.metadata
import sys
import types
from pathlib import Path

import pytest
import torch

from support import oracle
from support.oracle import assert_close, exact

BATCH, LENGTH, INNER, STATE = 2, 21, 8, 4


@pytest.fixture
def load(install, monkeypatch):
    """A function that imports one of the library's modules, but not its models."""
    try:
        version = importlib.metadata.version("mamba_ssm")
    except importlib.metadata.PackageNotFoundError:
        version = None
    if version != "2.2.4":
        pytest.skip("needs mamba_ssm 2.2.4")
    install()
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "torch-ext/pip")
    package = importlib.util.module_from_spec(importlib.util.find_spec("mamba_ssm"))
    monkeypatch.setitem(sys.modules, "mamba_ssm", package)
    monkeypatch.setitem(sys.modules, "selective_scan_cuda", types.ModuleType("selective_scan_cuda"))
    yield lambda name: importlib.import_module(f"mamba_ssm.{name}")
    for name in [n for n in sys.modules if n.startswith(("mamba_ssm.", "causal_conv1d_cuda"))]:
        del sys.modules[name]


def assert_same_function(fused, plain, *shapes):
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    exact_leaves = [exact(leaf).requires_grad_() for leaf in leaves]
    got, want = fused(*leaves), plain(*exact_leaves)
    dout = torch.randn_like(got)
    assert_close(got, want)
    wanted = torch.autograd.grad(want, exact_leaves, exact(dout))
    assert_close(torch.autograd.grad(got, leaves, dout), wanted)


def test_mamba(load):
    def scan(x, delta, A, B, C, D, z, *_):
        return x, x, x * z

    def scan_backward(x, delta, A, B, C, D, z, delta_bias, dout, states, out, dz, *_):
        zeros = map(torch.zeros_like, (delta, A, B, C))
        return dout * z, *zeros, None, None, dz.copy_(dout * x), x * z

    def fused(xz, weight, bias):
        x_proj, delta_proj = torch.ones(1 + 2 * STATE, INNER), torch.ones(INNER, 1)
        others = x_proj, delta_proj, torch.eye(INNER), None, torch.ones(INNER, STATE)
        return library.mamba_inner_fn(xz, weight[:, None], bias, *others)

    def plain(xz, weight, bias):
        x, z = xz.chunk(2, 1)
        return (oracle.conv(x, weight, bias, activation="silu")[0] * z).mT

    library = load("ops.selective_scan_interface")
    vars(library.selective_scan_cuda).update(fwd=scan, bwd=scan_backward)
    assert_same_function(fused, plain, (BATCH, 2 * INNER, LENGTH), (INNER, 4), (INNER,))


def test_mamba2_with_packed_sequences(load):
    channels, seq_idx = INNER + 2 * STATE, torch.arange(BATCH * LENGTH).view(BATCH, -1).int() // 9

    def scan(x, dt, A, B, C, z, **_):
        return x * z * B.sum(3, True) * C.sum(3, True), *[None] * 5

    def scan_backward(dout, x, dt, A, B, C, *_, z, dx, ddt, dB, dC, dz, **__):
        inputs = [tensor.detach().requires_grad_() for tensor in (x, B, C, z)]
        with torch.enable_grad():
            out = scan(inputs[0], dt, A, *inputs[1:])[0]
        for result, value in zip((dx, dB, dC, dz), torch.autograd.grad(out, inputs, dout)):
            result.copy_(value)
        return dx, ddt.zero_(), None, dB, dC, None, dz, None, None

    def fused(zxbcdt, weight, bias):
        one_head = torch.ones(1)
        return library.mamba_split_conv1d_scan_combined(
            zxbcdt, weight, bias, *[one_head] * 3, chunk_size=8, seq_idx=seq_idx, headdim=INNER
        )

    def plain(zxbcdt, weight, bias):
        z, xBC, _ = zxbcdt.split([INNER, channels, 1], 2)
        out = oracle.conv(xBC.mT, weight, bias, seq_idx=seq_idx, activation="silu")[0]
        x, B, C = out.mT.split([INNER, STATE, STATE], 2)
        return x * z * B.sum(2, True) * C.sum(2, True)

    library = load("ops.triton.ssd_combined")
    library._mamba_chunk_scan_combined_fwd = scan
    library._mamba_chunk_scan_combined_bwd = scan_backward
    shapes = (BATCH, LENGTH, INNER + channels + 1), (channels, 4), (channels,)
    assert_same_function(fused, plain, *shapes)
