"""Each way to install, with pip and with uv, gives a package that runs outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile

import pytest
from test_toolchains import VARIABLES, mock_rocm, plug_in, write
from uv import find_uv_bin

from buildlib import ROOT, BuildError, distribution, installed_torch, output_of, pip_hooks

USE_THE_PACKAGE = """
import importlib.metadata, torch, causal_conv1d
assert causal_conv1d.__version__ == importlib.metadata.version("causal-conv1d")
out = causal_conv1d.causal_conv1d_fn(torch.tensor([[[1.0, 2, 3]]]), torch.tensor([[10.0, 1]]))
assert out.tolist() == [[[1, 12, 23]]]
assert hasattr(torch.ops.causal_conv1d, "conv"), "exported programs name this namespace"
plugin = importlib.metadata.entry_points(group="vllm.general_plugins")["causal_conv1d"]
assert plugin.load().__name__ == "register_vllm"
print(causal_conv1d.backend_for("cpu"))
"""


class Machine:
    """A new virtual environment that borrows this one's torch and pip."""

    def __init__(self, folder):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        venv.create(folder / "venv", symlinks=True)
        (self.site,) = folder.glob("venv/lib/python*/site-packages")
        borrowed = (sysconfig.get_path("purelib"), installed_torch.folder().parent)
        (self.site / "borrowed.pth").write_text("".join(f"{path}\n" for path in borrowed))
        unset = ("PYTHONPATH", *VARIABLES)
        self.variables = {name: value for name, value in os.environ.items() if name not in unset}

    def remove_compilers(self):
        for program in ("git", "basename", "sed", "uname"):  # `git submodule` needs the others
            (self.folder / "venv/bin" / program).symlink_to(shutil.which(program))
        self.variables["PATH"] = str(self.folder / "venv/bin")

    def run(self, *arguments, program=None, succeeds=True):
        result = subprocess.run(
            [program or self.python, *arguments],
            cwd=self.folder,
            env=self.variables,
            capture_output=True,
            text=True,
        )
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout if succeeds else result.stderr

    def pip(self, command, *arguments, succeeds=True):
        return self.run("-m", "pip", command, "--no-cache-dir", *arguments, succeeds=succeeds)

    def install(self, installer, *arguments):
        if installer == "pip":
            return self.pip("install", *arguments)
        # uv doesn't see the borrowed torch, and would fetch another.
        options = ("--python", self.python, "--no-cache", "--no-deps")
        return self.run("pip", "install", *options, *arguments, program=find_uv_bin())

    def wheel_files(self, checkout):
        self.pip("wheel", "--no-deps", "--no-build-isolation", checkout)
        (wheel,) = self.folder.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            return set(archive.namelist())

    def backend(self):
        return self.run("-c", USE_THE_PACKAGE).strip()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    return folder / pip_hooks.build_sdist(str(folder))


def git(folder, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    return output_of("git", "-C", folder, *identity, *arguments)


@pytest.fixture
def checkout(sdist, tmp_path):
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    folder = (tmp_path / sdist.name.removesuffix(".tar.gz")).rename(tmp_path / "a checkout")
    for command in (["init"], ["add", "."], ["commit", "--message", "Add the sources"]):
        git(folder, *command)
    return folder


def test_an_sdist_builds_a_wheel_with_the_native_library(machine, tmp_path, sdist):
    machine.variables["CAUSAL_CONV1D_BACKENDS"] = "cpu"
    machine.pip("wheel", "--no-deps", sdist)
    (wheel,) = tmp_path.glob("causal_conv1d-*-cp39-abi3-*.whl")
    for installer in ("pip", "uv"):
        machine = Machine(tmp_path / installer)
        machine.install(installer, wheel)
        assert machine.backend() == "cpu"
    assert ": cpu backend" in machine.run("-m", "causal_conv1d")
    # Megatron's pin. With no index, only the installed package can meet it.
    assert "already satisfied" in machine.pip("install", "--no-index", "causal-conv1d~=1.5")

    (library,) = machine.site.glob("causal_conv1d/*.so")
    exported = output_of("nm", "--dynamic", "--defined-only", "--demangle", library).splitlines()
    assert any("PyInit_" in symbol for symbol in exported)
    assert [symbol for symbol in exported if symbol.split()[2].startswith("causal_conv1d::")] == []


def test_an_editable_install_has_the_library_and_follows_edits(machine, checkout):
    package = checkout / "torch-ext/causal_conv1d"
    (package / "_from_an_earlier_install.abi3.so").touch()
    machine.variables["CAUSAL_CONV1D_BACKENDS"] = "cpu"
    machine.install("uv", "--no-build-isolation", "--editable", checkout)
    assert machine.backend() == "cpu"
    assert len(list(package.glob("*.so"))) == 1
    (package / "added.py").write_text("print('added')")
    assert machine.run("-c", "import causal_conv1d.added") == "added\n"

    machine.variables["CAUSAL_CONV1D_BACKENDS"] = "none"
    assert not [name for name in machine.wheel_files(checkout) if name.endswith(".so")]


@pytest.mark.parametrize("isolation", [[], ["--no-build-isolation"]], ids=["isolated", "direct"])
@pytest.mark.parametrize("source", ["path", "git", "sdist", "editable"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_it_installs_without_a_compiler(machine, checkout, sdist, installer, source, isolation):
    machine.remove_compilers()
    targets = {
        "path": [checkout],
        "git": [f"git+{checkout.as_uri()}"],
        "sdist": [sdist],
        "editable": ["--editable", checkout],
    }
    machine.install(installer, *isolation, *targets[source])
    assert machine.backend() == "pytorch"


def test_a_wheel_has_the_checkouts_modules_and_leaves_nothing_there(machine, checkout):
    machine.remove_compilers()
    wanted = {"causal_conv1d/_ops.py", "causal_conv1d/py.typed"}
    for folder, root in (("torch-ext/causal_conv1d", "torch-ext"), ("torch-ext/pip",) * 2):
        wanted |= {p.relative_to(ROOT / root).as_posix() for p in (ROOT / folder).rglob("*.py")}

    def modules():
        return {name for name in machine.wheel_files(checkout) if ".dist-info/" not in name}

    (checkout / "torch-ext/causal_conv1d/deleted.py").touch()
    assert modules() == wanted | {"causal_conv1d/deleted.py"}
    (checkout / "torch-ext/causal_conv1d/deleted.py").unlink()
    assert modules() == wanted
    assert git(checkout, "status", "--short", "--", ":!*.pyc") == ""


@pytest.mark.parametrize("mode", [[], ["--editable"]], ids=["copied", "editable"])
@pytest.mark.parametrize("tools", ["setuptools==70.1.0", "setuptools==64.0.0 wheel"])
def test_the_oldest_setuptools_builds_it(machine, checkout, tools, mode):
    if "64" in tools and sys.version_info >= (3, 12):
        pytest.skip("setuptools 64 doesn't run on this Python")
    machine.install("uv", *tools.split(), "packaging")
    machine.remove_compilers()
    machine.install("pip", "--no-build-isolation", "--no-deps", *mode, checkout)
    assert machine.backend() == "pytorch"


@pytest.mark.parametrize(("version", "wheel"), [("59.6.0", True), ("70.0.0", False)])
def test_an_older_setuptools_is_refused(monkeypatch, version, wheel):
    """Before 61 it would ignore pyproject.toml, and install a package named UNKNOWN."""
    monkeypatch.setattr(distribution.setuptools, "__version__", version)
    monkeypatch.setattr(distribution, "find_spec", lambda name: wheel)
    with pytest.raises(BuildError, match=f"setuptools {version} is too old"):
        distribution.check_setuptools()


@pytest.mark.parametrize("isolation", [[], ["--no-build-isolation"]], ids=["isolated", "direct"])
def test_a_failing_compiler_stops_the_install_with_its_error(machine, checkout, isolation):
    machine.variables |= {"CXXFLAGS": "-include absent_header.h"}
    errors = machine.pip("install", *isolation, checkout, succeeds=False)
    assert "absent_header.h: No such file" in errors or "'absent_header.h' file not found" in errors
    assert not list(machine.site.glob("causal_conv1d*"))


def test_an_isolated_build_uses_a_rocm_from_pip_for_the_card_present(machine, checkout):
    """The mock's compiler fails on any real file, and pip shows the command."""
    root = mock_rocm(machine.site / "_rocm_sdk_core", llvm="lib/llvm")
    write(root / "__init__.py")
    write(root / "lib/llvm/bin/clang++", '#!/bin/sh\ncase "$*" in *.hip*) exit 1 ;; esac\n')
    plug_in(root, "gfx1151")
    machine.variables |= {"CAUSAL_CONV1D_BACKENDS": "rocm", "MAX_JOBS": "1"}
    errors = machine.pip("install", checkout, succeeds=False)
    assert "_rocm_sdk_core/lib/llvm/bin/clang++ -x hip" in errors
    assert set(re.findall(r"--offload-arch=(\w+)", errors)) == {"gfx1151"}


def test_torch_is_fetched_only_where_there_is_none(monkeypatch):
    monkeypatch.setenv("CAUSAL_CONV1D_BACKENDS", "cpu")
    assert pip_hooks.get_requires_for_build_wheel() == ["ninja"]
    monkeypatch.setattr(installed_torch, "find", lambda: None)
    assert pip_hooks.get_requires_for_build_wheel() == ["ninja", "torch>=2.10"]
