"""Which backend serves a device, and what the user is told. The GPUs here are make-believe."""

import ctypes
import importlib
import json
import runpy
import sys
import types
from unittest import mock

import pytest
import torch

GPU = torch.device("cuda", 0)


@pytest.fixture
def install(kernel, monkeypatch):
    """Makes the package look like a pip install, on a machine with one GPU."""
    backends, names = kernel._backends, [kind.name for kind in kernel._core.kinds.KINDS.values()]
    ops = {name: getattr(backends.pytorch, name) for name in names}
    triton = types.SimpleNamespace(check_device=lambda device: None, **ops)

    def set_up(libraries, architecture="9.0", has_triton=True, nvcc=()):
        monkeypatch.setattr(kernel._ops, "LIBRARIES", libraries, raising=False)
        monkeypatch.setattr(kernel._ops, "NVCC_RELEASE", nvcc, raising=False)
        monkeypatch.setattr(backends.libraries, "architecture_of", lambda device: architecture)
        monkeypatch.setattr(torch.version, "hip", "7.1" if "gfx" in architecture else None)
        monkeypatch.setattr(backends.native, "_bare_op", lambda namespace, name: None)
        monkeypatch.setitem(sys.modules, f"{kernel.__name__}._library_file", types.ModuleType("_"))
        monkeypatch.setitem(
            sys.modules, f"{backends.__name__}.triton", triton if has_triton else None
        )

    monkeypatch.setattr(kernel._core.slow, "_given", set())
    backends.BACKENDS.clear()
    yield set_up
    backends.BACKENDS.clear()


@pytest.mark.parametrize(
    ("built", "served", "others"),
    [
        ("7.0", [], ["7.2"]),
        ("8.0", ["8.9"], ["9.0"]),
        ("8.0 8.6", [], ["8.7"]),
        ("8.0 9.0", ["9.0"], []),
        ("8.0+PTX", ["8.7"], []),
        ("8.6", [], ["8.0"]),
        ("8.7", ["8.7"], ["8.9"]),
        ("9.0a", ["9.0"], []),
        ("9.0+PTX", ["12.0"], ["gfx942"]),
        ("10.0 10.0f", [], ["10.1"]),
        ("10.0a+PTX", [], ["10.3"]),
        ("10.0f", ["10.3"], []),
        ("10.1", ["11.0"], []),
        ("12.0+PTX", [], ["9.0"]),
        ("gfx90a gfx942", ["gfx942"], []),
        ("gfx942:xnack-", ["gfx942"], []),
        ("gfx942", [], ["gfx1201", "9.0"]),
    ],
)
def test_a_library_serves_only_the_gpus_that_it_runs_on(kernel, install, built, served, others):
    backend = "rocm" if "gfx" in built else "cuda"
    for present in served + others:
        install({backend: ("_library_file", built.split())}, present)
        assert kernel.backend_for(GPU) == (backend if present in served else "triton")


@pytest.mark.parametrize(
    ("present", "driver", "needed"),
    [("9.0", 11080, "12.0"), ("9.0", 12000, None), ("10.0", 12080, "12.9"), ("10.0", 13000, None)],
)
def test_a_library_needs_a_driver_for_its_nvcc(
    kernel, install, monkeypatch, present, driver, needed
):
    install({"cuda": ("_library_file", ["9.0+PTX"])}, present, nvcc=(12, 9))
    libcuda = types.SimpleNamespace(cuDriverGetVersion=lambda to: setattr(to._obj, "value", driver))
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": libcuda}.get)
    assert kernel.backend_for(GPU) == ("triton" if needed else "cuda")
    if needed:
        with pytest.warns(RuntimeWarning, match=f"slower triton.*driver for CUDA {needed} .update"):
            kernel._backends.BACKENDS[GPU]


def test_the_cures_fit_windows(kernel, install, monkeypatch):
    install({}, has_triton=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        _, (no_library, no_triton) = kernel._backends.choose(GPU)
    assert "WSL" in no_library and "pip install triton-windows" in no_triton


@pytest.mark.parametrize(
    ("setting", "backend", "words"),
    [
        (({},), "triton", "no cuda library .reinstall it with nvcc"),
        (({}, "gfx942"), "triton", "no rocm library .reinstall it with hipcc"),
        (({"cuda": ("_library_file", ["8.0"])},), "triton", "for 8.0 .*TORCH_CUDA_ARCH_LIST=9.0"),
        (({"cuda": ("_broken", ["9.0"])},), "triton", "does not load.*_broken.*reinstall"),
        (({}, "9.0", False), "pytorch", "no cuda library.*pip install triton"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_slower_backend_warns_once_with_reason_and_cure(kernel, install, setting, backend, words):
    install(*setting)
    assert kernel.backend_for(GPU) == backend  # Asking is no reason to warn.
    with pytest.warns(RuntimeWarning, match=f"slower {backend} backend on cuda:0.*{words}"):
        assert kernel._backends.BACKENDS[GPU].name == backend
    assert kernel._backends.BACKENDS[torch.device("cuda", 1)].name == backend


@pytest.mark.parametrize("folder", [".", "causal_conv1d", "variant.zip"])
@pytest.mark.parametrize(
    ("built", "present", "wanted"),
    [
        (["8.0", "9.0"], "9.0", "cuda"),
        (None, "9.0", "cuda"),
        (["8.0", "9.0"], "12.0", "triton"),
        (["gfx942"], "gfx942", "rocm"),
        (["gfx942"], "gfx1201", "triton"),
    ],
)
def test_a_hub_variant_serves_only_the_gpus_that_it_runs_on(
    kernel, install, monkeypatch, tmp_path, folder, built, present, wanted
):
    install(None, present)
    (tmp_path / "metadata.json").write_text(json.dumps({"backend": {"archs": built}}))
    monkeypatch.setattr(kernel._ops, "__file__", str(tmp_path / folder / "_ops.py"))
    monkeypatch.setattr(kernel._ops, "ops", mock.Mock())  # It has every op, for every device.
    assert kernel.backend_for(GPU) == wanted
    if wanted == "triton":
        with pytest.warns(RuntimeWarning, match=f"slower triton.*for {built[0]}.*={present}"):
            kernel._backends.BACKENDS[GPU]


@pytest.mark.parametrize("op", ["causal_conv1d_fn", "causal_conv1d_update"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_transform_warns_once_with_reason_and_cure(kernel, monkeypatch, op):
    x, state = torch.ones(2, 3, 1, 1, 2)
    tensors = (x, x[:, 0]) if op == "causal_conv1d_fn" else (x, state, x[:, 0])
    warn_slow = kernel._core.slow.warn_slow
    monkeypatch.setattr(kernel._core.slow, "warn_slow", lambda _, *rest: warn_slow(GPU, *rest))
    monkeypatch.setattr(kernel._core.slow, "_given", set())
    words = "slower pytorch backend on cuda:0.*torch.func.*use a batch axis and plain autograd"
    getattr(kernel, op)(*(tensor[0] for tensor in tensors))
    with pytest.warns(RuntimeWarning, match=words):
        torch.vmap(getattr(kernel, op))(*tensors)
    torch.vmap(getattr(kernel, op))(*tensors)


@pytest.mark.filterwarnings("error")
def test_the_cpu_without_a_library_runs_quietly_in_pytorch(kernel, install):
    install({})
    assert kernel.backend_for("cpu") == "pytorch"
    assert kernel.causal_conv1d_fn(torch.ones(1, 1, 3), torch.ones(1, 2)).tolist() == [[[1, 2, 2]]]


def test_other_devices_and_float64_take_pytorch(kernel):
    assert kernel.backend_for("mps") == "pytorch"
    assert kernel.backend_for("cpu", torch.float64) == "pytorch"


@pytest.mark.gpu
def test_float64_on_a_gpu_warns(kernel, monkeypatch):
    monkeypatch.setattr(kernel._core.slow, "_given", set())
    x = torch.ones(1, 1, 3, dtype=torch.float64, device="cuda")
    with pytest.warns(RuntimeWarning, match="float64"):
        assert kernel.causal_conv1d_fn(x, x[0]).tolist() == [[[1, 2, 3]]]


def test_a_good_native_call_runs_no_python_check(kernel, native, monkeypatch):
    monkeypatch.setattr(kernel._core.checks, "check_tensor", check := mock.Mock())
    x, state = torch.ones(2, 1, 1, 2, device=native.device)
    assert kernel.causal_conv1d_fn(x, x[0]).tolist() == [[[1, 2]]]
    assert kernel.causal_conv1d_update(x, state, x[0]).tolist() == [[[2, 2]]]
    check.assert_not_called()


def test_the_report_names_each_backend(kernel, capsys):
    with pytest.raises(SystemExit) as stop:
        runpy.run_module(kernel.__name__, run_name="__main__")
    report = capsys.readouterr().out
    assert stop.value.code == 0
    assert f"causal-conv1d {kernel.__version__}" in report
    assert f": {kernel.backend_for('cpu')} backend" in report
    assert report.count("self-check passed") == 1 + torch.accelerator.device_count()


def test_the_report_notices_a_wrong_result(kernel, capsys, monkeypatch):
    report = importlib.import_module(".__main__", kernel.__name__)

    def faulty(x, *arguments, **keywords):
        return kernel.causal_conv1d_fn(x, *arguments, **keywords) + (x.dtype == torch.float32) / 100

    monkeypatch.setattr(report, "causal_conv1d_fn", faulty)
    monkeypatch.delitem(sys.modules, report.__name__)
    assert report.main() == 1
    assert "self-check FAILED" in capsys.readouterr().out
