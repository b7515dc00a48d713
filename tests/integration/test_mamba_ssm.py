"""mamba_ssm's Mamba2 on this package, against the same layer on PyTorch's convolution."""

import importlib.util
import sys
import types

import pytest
import torch
import torch.nn.functional as F

# Its other kernels are Triton's.
pytestmark = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def layer(device, install, monkeypatch):
    if not importlib.util.find_spec("mamba_ssm"):
        pytest.skip("needs mamba_ssm")
    install()
    # Mamba2 doesn't use the library's own extension.
    monkeypatch.setitem(sys.modules, "selective_scan_cuda", types.ModuleType("selective_scan_cuda"))
    with monkeypatch.context() as importing:
        importing.setenv("MAMBA_DETERMINISTIC", "1")  # Spares minutes of autotuning.
        from mamba_ssm import Mamba2
    return Mamba2(128, d_state=64, headdim=64, chunk_size=64, layer_idx=0).to(device)


def pytorch_conv(x, weight, bias, activation, seq_idx):
    out = F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))
    return F.silu(out).mT.contiguous().mT


def on_pytorch(layer, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layer, "use_mem_eff_path", False)
        patch.setattr("mamba_ssm.modules.mamba2.causal_conv1d_fn", pytorch_conv)
        return layer(x)


def assert_match(got, want):
    """The scan multiplies in TF32, which has 10 bits."""
    torch.testing.assert_close(got, want, rtol=0, atol=1e-2 * want.abs().max().item())


def test_fused_path(layer, device, calls):
    x, dout = torch.randn(2, 2, 128, 128, device=device)
    leaves = [x.requires_grad_(), *layer.parameters()]
    results = on_pytorch(layer, x), layer(x)
    wanted, got = ([out, *torch.autograd.grad(out, leaves, dout)] for out in results)
    assert calls == {"forward": 2, "backward": 1}  # Its backward recomputes the convolution.
    for pair in zip(got, wanted, strict=True):
        assert_match(*pair)


@torch.no_grad()
def test_prefill_then_decode(layer, device, calls):
    from mamba_ssm.utils.generation import InferenceParams

    x = torch.randn(2, 128, 128, device=device)
    cache, outputs = InferenceParams(max_seqlen=128, max_batch_size=2), []
    for piece in x.split([112] + [1] * 16, dim=1):
        outputs.append(layer(piece, inference_params=cache))
        cache.seqlen_offset += piece.shape[1]
    assert calls == {"forward": 1, "update": 16}
    assert_match(torch.cat(outputs, 1), on_pytorch(layer, x))
