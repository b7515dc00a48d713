"""vLLM's own tests of the two functions, unedited, on the adapter. $VLLM_SOURCE is its checkout."""

import os
import runpy

import engine_setup
import pytest
import torch

engine_setup.prepare()
engine_setup.let_vllm_run_on_any_host()
if not torch.cuda.is_available():  # The adapter needs no GPU, so none of the tests has to skip.
    from vllm.platforms import current_platform

    type(current_platform).device_type = "cpu"
    type(current_platform).is_cuda_alike = lambda _: True
    type(current_platform).manual_seed_all = lambda *_: None

_THEIRS = runpy.run_path(f"{os.environ['VLLM_SOURCE']}/tests/kernels/mamba/test_causal_conv1d.py")
globals().update({name: test for name, test in _THEIRS.items() if name.startswith("test_")})


@pytest.fixture(autouse=True)
def _on_the_adapter(request, kernel, calls, monkeypatch):
    for name in kernel.engines.vllm.__all__:
        monkeypatch.setitem(request.function.__globals__, name, getattr(kernel.engines.vllm, name))
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    yield
    assert calls or "rejects" in request.node.name
