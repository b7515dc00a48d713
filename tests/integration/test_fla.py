"""fla's short convolution on this package, against the oracle."""

import importlib.util

import pytest
import torch

from support import oracle
from support.oracle import assert_close, exact


@pytest.fixture
def layer(device, install):
    if not importlib.util.find_spec("fla"):
        pytest.skip("needs fla-core")
    install()
    from fla.modules import ShortConvolution

    # They look for the package once, and an earlier test may have imported them without it.
    for name in ("ops", "backends.cuda.ops"):
        importlib.reload(importlib.import_module(f"fla.modules.causal_conv1d.{name}"))
    return ShortConvolution(256, 4, bias=True, backend="cuda", device=device, dtype=torch.bfloat16)


def expected(layer, x, dout, seq_idx=None):
    """The output, then the gradients of x, the weight and the bias."""
    leaves = [exact(tensor).requires_grad_() for tensor in (x, layer.weight, layer.bias)]
    out, _ = oracle.conv(leaves[0].mT, leaves[1][:, 0], leaves[2], seq_idx, activation="silu")
    return out.mT, *torch.autograd.grad(out.mT, leaves, exact(dout))


@pytest.mark.parametrize("packed", [False, True])
def test_forward_and_backward(layer, device, calls, packed):
    x, dout = torch.randn(2, 1, 96, 256, device=device, dtype=torch.bfloat16)
    offsets = torch.tensor([0, 40, 42, 96])
    seq_idx = torch.repeat_interleave(offsets.diff())[None] if packed else None
    out, _ = layer(x.requires_grad_(), cu_seqlens=offsets.to(device) if packed else None)
    results = out, *torch.autograd.grad(out, [x, layer.weight, layer.bias], dout)
    assert calls == {"forward": 1, "backward": 1}
    assert_close(results, expected(layer, x, dout, seq_idx))


def test_decode(layer, device, calls):
    x = torch.randn(3, 6, 256, device=device, dtype=torch.bfloat16)
    cache, outputs = None, []
    with torch.no_grad():
        for token in x.split(1, dim=1):
            out, cache = layer(token, cache=cache, output_final_state=True)
            outputs.append(out)
    assert calls == {"update": 6}
    assert_close(torch.cat(outputs, 1), expected(layer, x, x)[0])


def test_its_checkpoint_loads_into_the_module(layer, kernel, device):
    module = kernel.CausalConv1d(256, activation="silu", device=device, dtype=torch.bfloat16)
    module.load_state_dict(layer.state_dict())
    x = torch.randn(2, 9, 256, device=device, dtype=torch.bfloat16)
    assert torch.equal(module(x), layer(x)[0])


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_backward_after_its_own_triton_forward(layer, device, calls):
    x, dout = torch.randn(2, 2, 96, 256, device=device, dtype=torch.bfloat16)
    layer.backend = "mix"
    out, _ = layer(x.requires_grad_())
    gradients = torch.autograd.grad(out, [x, layer.weight, layer.bias], dout)
    assert calls == {"backward": 1}
    assert_close(gradients, expected(layer, x, dout)[1:])
