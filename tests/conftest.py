"""Loads the kernel as its users do, and lists the devices and backends to test."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings
from kernels import get_kernel

from support import triton_interpreter
from support.cases import LARGE_PLANS

REPO_ID = "kernels-community/causal-conv1d"
os.environ.setdefault("LOCAL_KERNELS", f"{REPO_ID}={Path(__file__).parents[1]}")

# Set by tools/emulate.py, whose library runs the GPU kernels on CPU tensors.
EMULATED = "EMULATED_GPU" in os.environ

# Set here, as the hub's CI runs a copy of this folder that has no pyproject.toml beside it.
collect_ignore = ["integration"]  # Slow, and needs other libraries: name the folder to run it.
MARKERS = [
    "kernels_ci: the subset that the hub's CI runs, in under a minute",
    "gpu: skipped without a GPU",
    "large: too slow for the emulator and the memory checkers",
    "own_plans: runs with the plans that its inputs' sizes would get",
]

settings.register_profile("quick", max_examples=100, derandomize=True)
settings.register_profile("thorough", max_examples=3000, derandomize=False)
settings.load_profile("quick")


class Target(NamedTuple):
    device: str
    backend: str  # "native", "triton" or "pytorch"

    @property
    def checks_index_values(self):
        """A GPU can't raise without a sync, and the emulator runs a GPU's code."""
        return self.device == "cpu" and self.backend != "triton" and not EMULATED


def pytest_addoption(parser):
    parser.addoption(
        "--triton",
        action="store_true",
        help="test the Triton backend alone: on the GPU, or without one in Triton's interpreter",
    )


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("triton") and not torch.cuda.is_available():
        triton_interpreter.enable()
    # Slow tests are neighbours, and xdist would hand them all to one worker.
    if getattr(config.option, "maxschedchunk", 0) is None:
        config.option.maxschedchunk = 4
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    # Apart from the rest, as each case needs its own compilation or the slow interpreter.
    if not config.getoption("triton"):
        items[:] = [i for i in items if "-triton" not in i.name]
    elif torch.cuda.is_available():
        items[:] = [i for i in items if "cuda-triton" in i.name]
    else:
        small = [i for i in items if not (i.get_closest_marker("large") or "_many_" in i.name)]
        # Triton leaves drafts and `out` to PyTorch, so the models' cases are enough.
        repeats = re.compile("_drafts-|given_outputs-|-in_place-")
        items[:] = [i for i in small if "cpu-triton" in i.name and not repeats.search(i.name)]
    if EMULATED:
        items[:] = [
            i for i in items if "cpu-native" in i.name and not i.get_closest_marker("large")
        ]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def _on(device, value, name):
    return pytest.param(value, id=name, marks=[pytest.mark.gpu] * (device == "cuda"))


def _targets(*backends):
    return [
        _on(device, Target(device, backend), f"{device}-{backend}")
        for device in ("cpu", "cuda")
        for backend in backends
    ]


@pytest.fixture(scope="session")
def kernel():
    return get_kernel(REPO_ID, version=3, backend=None if torch.cuda.is_available() else "cpu")


@pytest.fixture
def install(kernel, monkeypatch):
    """A function that makes the build importable as `causal_conv1d`, as users of the hub do."""
    # Importing a submodule under the new name puts a second copy of it in the package.
    attributes = dict(vars(kernel))
    yield lambda: monkeypatch.setitem(sys.modules, "causal_conv1d", kernel)
    vars(kernel).update(attributes)
    for name in [name for name in sys.modules if name.startswith("causal_conv1d.")]:
        del sys.modules[name]


@pytest.fixture
def in_new_process(kernel):
    """A function that runs a script, in which `load()` imports the build. Returns its stderr."""
    prelude = f"""
        import pathlib, sys, torch, kernels
        def load():
            return kernels.get_local_kernel(pathlib.Path({kernel.__path__[0]!r}))
    """

    def run(script):
        command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(script)]
        output = subprocess.run(command, capture_output=True, text=True)
        assert output.returncode == 0, output.stderr
        return output.stderr

    return run


@pytest.fixture
def check_released(kernel, tmp_path):
    """A function that runs a script of `released/`, which must pass each file that matches.

    Those files name the pip package's modules and ops, so the build gets its name and `_ops.py`.
    """
    released = Path(__file__).with_name("released")
    package = shutil.copytree(kernel.__path__[0], tmp_path / "causal_conv1d")
    is_native = kernel.backend_for("cpu") == "cpu"
    libraries = {"cpu": (kernel._ops.ops.name, [])} if is_native else {}
    (package / "_ops.py").write_text(
        f"import torch\nLIBRARIES = {libraries}\nops = torch.ops.causal_conv1d\n"
        "add_op_namespace_prefix = 'causal_conv1d::{}'.format\n"
    )

    def check(pattern, script, *arguments):
        command = [sys.executable, released / script, *arguments]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        output = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert output.returncode == 0, output.stderr
        files = {f"{path.parent.name}/{path.name}" for path in released.glob(f"*/{pattern}")}
        assert files and files <= set(output.stdout.split())

    return check


@pytest.fixture(params=[_on(device, device, device) for device in ("cpu", "cuda")])
def device(request):
    """Each device, served by the backend that a user would get."""
    return request.param


@pytest.fixture(params=_targets("native", "triton", "pytorch"))
def target(request, kernel):
    """Each device with each backend."""
    yield from _select(request, kernel)


@pytest.fixture(params=_targets("native"))
def native(request, kernel):
    """Each device that the loaded build serves natively."""
    yield from _select(request, kernel)


@pytest.fixture
def gpu(native):
    """A device whose library has the GPU kernels: a card, or the CPU under an emulator."""
    if native.checks_index_values:
        pytest.skip("needs the GPU kernels")
    return native.device


def _stands_in_for_large_inputs(test):
    if test.get_closest_marker("large") or test.get_closest_marker("own_plans"):
        return False
    return getattr(test.callspec.params.get("case"), "stands_in_for_large", True)


def _select(request, kernel):
    target = request.param
    if target == Target("cpu", "triton"):
        with kernel._backends.forced("triton"), triton_interpreter.like_a_gpu(kernel):
            yield target
    elif target.backend != "native":
        with kernel._backends.forced(target.backend):
            yield target
    elif kernel.backend_for(target.device) in ("triton", "pytorch"):
        pytest.skip(f"this build has no native library for {target.device}")
    elif _stands_in_for_large_inputs(request.node):
        with kernel.routes.forced(target.device, **LARGE_PLANS):
            yield target
    else:
        yield target
