"""Each way to pip install gives a package that runs outside the checkout.

Two tests build a library, the CPU's, and they compile its kernels once between them.
"""

import os
import shlex
import shutil
import subprocess
import sysconfig
import tarfile
import venv

import pytest

from buildlib import distribution, installed_torch, pip_hooks, toolchain

USE_THE_PACKAGE = """
import importlib.metadata, torch, causal_conv1d
assert causal_conv1d.__version__ == importlib.metadata.version("causal-conv1d")
out = causal_conv1d.causal_conv1d_fn(torch.tensor([[[1.0, 2, 3]]]), torch.tensor([[10.0, 1]]))
assert out.tolist() == [[[1, 12, 23]]]
print(causal_conv1d.backend_for("cpu"))
"""

# The kernels see neither torch nor Python, so their objects suit any install of the same sources.
# The binding is compiled and the library linked each time.
CACHING_COMPILER = """#!/bin/sh
set -e
for output; do :; done
case $output in objects/causal-conv1d/*) ;; *) exec {compiler} "$@" ;; esac
kept={cache}/$output
if [ -f "$kept" ]; then exec cp "$kept" "$output"; fi
{compiler} "$@"
mkdir -p "$(dirname "$kept")"
cp "$output" "$kept"
"""


class Machine:
    """A new virtual environment that borrows this one's torch and pip."""

    def __init__(self, folder):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        venv.create(folder / "venv", symlinks=True)
        (site,) = folder.glob("venv/lib/python*/site-packages")
        borrowed = (sysconfig.get_path("purelib"), installed_torch.folder().parent)
        (site / "borrowed.pth").write_text("".join(f"{path}\n" for path in borrowed))
        self.variables = {k: v for k, v in os.environ.items() if k not in ("CXX", "PYTHONPATH")}

    def remove_compilers(self):
        (self.folder / "venv/bin/git").symlink_to(shutil.which("git"))
        self.variables["PATH"] = str(self.folder / "venv/bin")

    def run(self, *arguments, succeeds=True):
        result = subprocess.run(
            [self.python, *arguments],
            cwd=self.folder,
            env=self.variables,
            capture_output=True,
            text=True,
        )
        assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
        return result.stdout if succeeds else result.stderr

    def pip(self, command, *arguments, succeeds=True):
        return self.run("-m", "pip", command, "--no-cache-dir", *arguments, succeeds=succeeds)

    def backend(self):
        return self.run("-c", USE_THE_PACKAGE).strip()


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    return folder / pip_hooks.build_sdist(str(folder))


@pytest.fixture(scope="module")
def checkout(sdist):
    with tarfile.open(sdist) as archive:
        archive.extractall(sdist.parent, filter="data")
    folder = sdist.parent / distribution.stem()
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Add the sources"]):
        subprocess.run([*git, *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def caching_compiler(tmp_path_factory):
    """The variables that have an install build the CPU library with it."""
    folder = tmp_path_factory.mktemp("compiler")
    first, *options = toolchain.host_compiler()
    compiler = shlex.join([shutil.which(first), *options])
    script = folder / "c++"
    script.write_text(CACHING_COMPILER.format(compiler=compiler, cache=shlex.quote(str(folder))))
    script.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "CAUSAL_CONV1D_BACKENDS": "cpu"}


def test_an_sdist_builds_a_wheel_with_the_native_library(machine, sdist, caching_compiler):
    machine.variables |= caching_compiler
    machine.pip("wheel", "--no-deps", sdist)
    (wheel,) = machine.folder.glob("causal_conv1d-2.*-cp39-abi3-*.whl")
    machine.pip("install", wheel)
    assert machine.backend() == "cpu"
    assert ": cpu backend" in machine.run("-m", "causal_conv1d")


def test_the_native_library_installs_without_build_isolation(machine, checkout, caching_compiler):
    machine.variables |= caching_compiler
    machine.pip("install", "--no-build-isolation", checkout)
    assert machine.backend() == "cpu"


@pytest.mark.parametrize("isolation", [[], ["--no-build-isolation"]], ids=["isolated", "direct"])
@pytest.mark.parametrize("source", ["path", "git", "sdist"])
def test_it_installs_without_a_compiler(machine, checkout, sdist, source, isolation):
    machine.remove_compilers()
    target = {"path": checkout, "git": f"git+{checkout.as_uri()}", "sdist": sdist}[source]
    machine.pip("install", *isolation, target)
    assert machine.backend() == "pytorch"


@pytest.mark.parametrize("isolation", [[], ["--no-build-isolation"]], ids=["isolated", "direct"])
def test_a_failing_compiler_stops_the_install_with_its_error(machine, checkout, isolation):
    machine.variables |= {"CAUSAL_CONV1D_BACKENDS": "", "CXXFLAGS": "-include absent_header.h"}
    errors = machine.pip("install", *isolation, checkout, succeeds=False)
    assert "absent_header.h: No such file" in errors or "'absent_header.h' file not found" in errors
    assert not list(machine.folder.glob("venv/lib/python*/site-packages/causal_conv1d*"))


def test_torch_is_fetched_only_where_there_is_none(monkeypatch):
    monkeypatch.setenv("CAUSAL_CONV1D_BACKENDS", "cpu")
    assert pip_hooks.get_requires_for_build_wheel() == ["ninja"]
    monkeypatch.setattr(installed_torch, "find", lambda: None)
    assert pip_hooks.get_requires_for_build_wheel() == ["ninja", "torch>=2.10"]
