"""Loads the kernel as its users do, and lists the devices and backends to test."""

import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings
from kernels import get_kernel

from support import triton_interpreter
from support.calls import valid_call
from support.cases import LARGE_PLANS
from support.fusions import SMALL, UNFUSED
from support.memory import MAIN_LAYOUTS, Memory

REPO_ID = "kernels-community/causal-conv1d"
os.environ.setdefault("LOCAL_KERNELS", f"{REPO_ID}={Path(__file__).parents[1]}")

# Set by the emulator and the AMD interpreter, whose libraries run the GPU kernels on CPU tensors.
EMULATED = "EMULATED_GPU" in os.environ
HAS_GPU = torch.cuda.is_available() and not EMULATED
DEVICES = ("cpu", "cuda") if HAS_GPU else ("cpu",)

# Set here, as the hub's CI runs a copy of this folder that has no pyproject.toml beside it.
collect_ignore = ["integration"]  # Slow, and needs other libraries: name the folder to run it.
MARKERS = [
    "kernels_ci: the subset that the hub's CI runs, in under a minute",
    "gpu: runs on a GPU; without one, the test is reported once as skipped",
    "native: runs on the native backend",
    "triton: runs on the Triton backend, and only with --triton",
    "pytorch: runs on the PyTorch backend",
    "large: too slow for the emulator, the interpreters and the memory checkers",
    "no_launch: reaches no kernel, so the emulator and the AMD interpreter leave it out",
    "own_plans: runs with the plans that its inputs' sizes would get",
]
NO_GPU = "needs a GPU, as does the cuda run of every test that takes a device"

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

    @property
    def is_interpreted_triton(self):
        return self == ("cpu", "triton")


def pytest_addoption(parser):
    parser.addoption(
        "--triton",
        action="store_true",
        help="test the Triton backend alone: on the GPU, or without one in Triton's interpreter",
    )
    parser.addoption("--route", action="append", help="a setting to force, such as capability=75")


def pytest_configure(config):
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.getoption("triton") and not HAS_GPU:
        triton_interpreter.enable()
    # Slow tests are neighbours, and xdist would hand them all to one worker.
    if getattr(config.option, "maxschedchunk", 0) is None:
        config.option.maxschedchunk = 4
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)


def _param(value, device, backend=None):
    markers = ["gpu"] * (device == "cuda") + [backend] * bool(backend)
    name = f"{device}-{backend}" if backend else device
    return pytest.param(value, id=name, marks=[getattr(pytest.mark, each) for each in markers])


def _targets(devices, backends):
    return [_param(Target(*pair), *pair) for pair in product(devices, backends)]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        # Triton runs apart, as each case needs its own compilation or the slow interpreter.
        if metafunc.config.getoption("triton"):
            targets = _targets(DEVICES[-1:], ["triton"])
        else:
            targets = _targets(DEVICES, ["native"] if EMULATED else ["native", "pytorch"])
        metafunc.parametrize("target", targets, indirect=True)


def _is_selected(test, triton):
    markers = {marker.name for marker in test.iter_markers()}
    if EMULATED:
        return "native" in markers and not markers & {"gpu", "large", "no_launch"}
    if triton:
        return "triton" in markers and (HAS_GPU or not markers & {"gpu", "large"})
    return True


def pytest_collection_modifyitems(config, items):
    selected, skipped = [], set()
    for test in items:
        if not _is_selected(test, config.getoption("triton")):
            continue
        if test.get_closest_marker("gpu") and not HAS_GPU:
            if test.function in skipped:
                continue
            skipped.add(test.function)
            test.add_marker(pytest.mark.skip(reason=NO_GPU))
        selected.append(test)
    items[:] = selected


def pytest_runtest_setup():
    """A test draws the same values in any sample of the suite, and in any order."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def kernel(pytestconfig):
    kernel = get_kernel(REPO_ID, version=3, backend=None if HAS_GPU else "cpu")
    route = dict(setting.split("=") for setting in pytestconfig.getoption("route") or ())
    with kernel.routes.forced(DEVICES[-1], **route) if route else nullcontext():
        yield kernel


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
def as_installed(kernel, tmp_path):
    """The environment of a process in which the build has the pip package's name and `_ops.py`."""
    package = shutil.copytree(kernel.__path__[0], tmp_path / "causal_conv1d")
    library = next(package.glob("*_cpu_*.abi3.so"), None)
    libraries = {"cpu": (library.name.partition(".")[0], [])} if library else {}
    (package / "_ops.py").write_text(
        f"import torch\nLIBRARIES = {libraries}\nops = torch.ops.causal_conv1d\n"
        "add_op_namespace_prefix = 'causal_conv1d::{}'.format\n"
    )
    return os.environ | {"PYTHONPATH": str(tmp_path)}


@pytest.fixture
def check_released(as_installed):
    """A function that runs a script of `released/`, which must pass each file that matches."""
    released = Path(__file__).with_name("released")

    def check(pattern, script, *arguments):
        command = [sys.executable, released / script, *arguments]
        output = subprocess.check_output(command, env=as_installed, text=True)
        files = {f"{path.parent.name}/{path.name}" for path in released.glob(f"*/{pattern}")}
        assert files and files <= set(output.split())

    return check


@pytest.fixture(params=[_param(device, device) for device in DEVICES])
def device(request):
    """Each device, served by the backend that a user would get."""
    return request.param


@pytest.fixture
def target(request, kernel):
    """Each device with each backend."""
    yield from _select(request, kernel)


@pytest.fixture
def memory(target):
    return Memory(target.device)


@pytest.fixture
def valid(kernel, target):
    """A function that returns a `valid_call` on the target, with the same values each time."""
    return lambda *given, **options: valid_call(kernel, Memory(target.device), *given, **options)


@pytest.fixture(params=_targets(DEVICES, ["native"]))
def native(request, kernel):
    """Each device that the loaded build serves natively."""
    yield from _select(request, kernel)


@pytest.fixture(params=_targets(["cpu" if EMULATED else "cuda"], ["native"]))
def gpu(request, kernel):
    """The device whose library has the GPU kernels: a card, or the CPU under an emulator."""
    for target in _select(request, kernel):
        yield target.device


@pytest.fixture(params=MAIN_LAYOUTS)
def layout(request):
    return request.param


@pytest.fixture(params=[UNFUSED, *SMALL], ids=str)
def fusion(request):
    return request.param


@pytest.fixture
def fresh_compiler(kernel, monkeypatch):
    """A traced call on CPU tensors also takes the fused ops, as one on a GPU does."""
    torch.compiler.reset()
    monkeypatch.setattr(kernel._run.ops, "FUSING_DEVICE_TYPES", ("cuda", "cpu"))


@pytest.fixture(params=["eager", "op", "served"])
def way(request, kernel, target, monkeypatch):
    """Runs a test eagerly, through the ops, or as if a fused forward served every call."""
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton: not before --triton.

    if request.param == "op":
        monkeypatch.setattr(kernel._run.ops, "FUSING_DEVICE_TYPES", ("cuda", "cpu"))
        with FlopCounterMode(display=False):
            yield "op"
        return
    if request.param == "served":
        backend = kernel._backends.BACKENDS[torch.empty(0, device=target.device).device]
        serve = backend.serve

        @torch.no_grad()
        def serve_every_forward(call):
            results = serve(call)
            if results or not isinstance(call, kernel._core.calls.Conv):
                return results
            return [each.detach() for each in kernel._backends.compose.compose(call, serve)]

        monkeypatch.setattr(backend, "serve", serve_every_forward)
    yield request.param


def _stands_in_for_large_inputs(test):
    if test.get_closest_marker("large") or test.get_closest_marker("own_plans"):
        return False
    return getattr(test.callspec.params.get("case"), "stands_in_for_large", True)


def _select(request, kernel):
    target = request.param
    if target.is_interpreted_triton:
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
