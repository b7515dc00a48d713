"""Compiles the Triton kernels for GPUs that need not be present. `pytest --triton` runs them.

Also checks what the user is told where Triton can't serve.
"""

import importlib
import re
import subprocess
import types
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton", minversion="3.6")

GPU = torch.device("cuda", 0)
TARGETS = {
    "sm_90": ("cuda", 90, 32),
    "gfx942": ("hip", "gfx942", 64),
    "gfx1201": ("hip", "gfx1201", 32),
}


@pytest.fixture
def compiled(request, kernel, monkeypatch):
    """Turns each launch into a compilation, and lists the results."""
    name = getattr(request, "param", "sm_90")
    driver = types.SimpleNamespace(
        get_current_device=lambda: name,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget(*TARGETS[name]),
    )
    kernels, run = [], triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **keywords):
        kernels.append(run(self, *arguments, warmup=True, **keywords))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    backend = importlib.import_module("._backends.triton", kernel.__name__)
    monkeypatch.setattr(backend, "_warp_size", backend._warp_size.__wrapped__)
    with kernel._backends.forced("triton"):
        yield kernels


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def train(kernel, layout, length=64, rows=2, with_options=False):
    x = zeros(rows, 64, length) if layout == "cf" else zeros(rows, length, 64).mT
    ids = torch.zeros(rows, length, dtype=torch.int32) if with_options else None
    initial = zeros(rows, 64, 3).requires_grad_() if with_options else None
    results = kernel.causal_conv1d_fn(
        x.requires_grad_(), zeros(64, 4), zeros(64), ids, initial, with_options, activation="silu"
    )
    results = results if with_options else [results]
    torch.autograd.backward(results, [torch.zeros_like(result) for result in results])


def decode(kernel, length=1, rows=2, with_options=False):
    indices = torch.zeros(rows, dtype=torch.int32) if with_options else None
    x, pool = zeros(rows, 64, length), zeros(rows, 64, 4)
    kernel.causal_conv1d_update(x, pool, zeros(64, 4), zeros(64), "silu", indices, indices)


def scratch_bytes(compiled, folder):
    if "amdgcn" in compiled.asm:
        return int(re.search(r"private_segment_fixed_size:\s*(\d+)", compiled.asm["amdgcn"])[1])
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def widest_load(compiled):
    """In bytes."""
    if "amdgcn" in compiled.asm:
        loads = re.findall(
            r"(?:global|buffer)_load_(?:dword(?:x(\d))?|b(\d+))", compiled.asm["amdgcn"]
        )
        return max(int(bits) // 8 if bits else 4 * int(words or 1) for words, bits in loads)
    loads = re.findall(r"ld\.global(?:\.v(\d))?\.b(\d+)", compiled.asm["ptx"])
    return max(int(count or 1) * int(bits) // 8 for count, bits in loads)


@pytest.mark.parametrize("compiled", TARGETS, indirect=True)
def test_training_loads_vectors_and_spills_nothing(kernel, compiled, layout, tmp_path):
    train(kernel, layout)
    assert [each.name for each in compiled] == ["forward_kernel", "backward_kernel"]
    for each in compiled:
        assert scratch_bytes(each, tmp_path) == 0
        # In channel-last, a thread has few channels so that it can hold many steps.
        assert widest_load(each) >= (16 if layout == "cf" else 4)


@pytest.mark.parametrize("compiled", TARGETS, indirect=True)
def test_every_option_compiles(kernel, compiled):
    train(kernel, "cl", with_options=True)
    decode(kernel, with_options=True)
    names = [each.name for each in compiled]
    assert names == ["forward_kernel", "backward_kernel", "update_kernel"]


def test_a_new_length_or_batch_compiles_nothing(kernel, compiled, layout):
    for rows, length in [(2, 64), (1, 1), (3, 2), (16, 65), (1, 72), (2, 2047), (1, 4096)]:
        train(kernel, layout, length, rows, with_options=layout == "cl")
        decode(kernel, length, rows)
    assert len({each.hash for each in compiled}) == 3


OFFSETS = torch.tensor([0, 3, 8], dtype=torch.int32)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("fn", {"weight": zeros(2, 100)}, r"a width over \d+"),
        ("fn", {"weight": zeros(2, 2), "dilation": 1000}, r"a history over \d+"),
        ("fn", {"cu_seqlens": OFFSETS, "return_final_states": True}, "cu_seqlens with states"),
        ("update", {"conv_state": zeros(1, 2, 33)}, "a conv_state of over 32 columns"),
        ("prefill", {"conv_state": zeros(2, 2, 3), "cu_seqlens": OFFSETS}, "causal_conv1d_prefill"),
    ],
)
def test_a_declined_call_warns_once_with_reason_and_cure(
    kernel, compiled, monkeypatch, name, arguments, reason
):
    backend, warn_slow = kernel._backends.triton, kernel._core.slow.warn_slow
    monkeypatch.setattr(backend, "warn_slow", lambda _, *rest: warn_slow(GPU, *rest))
    monkeypatch.setattr(kernel._core.slow, "_given", set())
    function = getattr(kernel, f"causal_conv1d_{name}")
    arguments = {"x": zeros(1, 2, 8), "weight": zeros(2, 4)} | arguments
    words = f"slower pytorch backend on cuda:0.*{reason} .*install it with its native library"
    with pytest.warns(RuntimeWarning, match=words):
        function(**arguments)
    function(**arguments)
    assert not compiled


@pytest.mark.parametrize(
    ("version", "fault", "backend", "words"),
    [
        ("3.5.1", None, "pytorch", "Triton 3.5.1 is too old .install 3.6 or later"),
        ("3.6.0", "no cc", "pytorch", "does not start: no cc .it needs a C compiler"),
        ("3.6.0", None, "triton", "because no library.$"),
        ("3.10.0+git", None, "triton", "because no library.$"),
    ],
    ids=["old", "broken", "oldest", "newer"],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_only_an_unfit_triton_is_passed_over_with_reason_and_cure(
    kernel, monkeypatch, version, fault, backend, words
):
    no_library = mock.Mock(side_effect=kernel._backends.Unavailable("no library"))
    start = mock.Mock(side_effect=fault and RuntimeError(fault))
    driver = types.SimpleNamespace(get_current_target=start)
    monkeypatch.setattr(triton, "__version__", version)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(kernel._backends.native, "NativeBackend", no_library)
    monkeypatch.setattr(kernel._core.slow, "_given", set())
    backends = kernel._backends._Table()
    with pytest.warns(RuntimeWarning, match=f"slower {backend} backend on cuda:0.*{words}"):
        assert backends[GPU].name == backend
    assert backends[torch.device("cuda", 1)].name == backend
