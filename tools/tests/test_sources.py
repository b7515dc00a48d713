"""What a compiler alone can show of the sources, such as that kernel-builder's steps take them."""

import re
import subprocess
from dataclasses import replace

import pytest

from buildlib import ROOT, BuildError, hipify, manifest, ninja
from buildlib.library import binding_steps
from buildlib.toolchain import host_toolchain
from tools.common import sources, steps_for

INCLUDE = f"-I{ROOT}/causal-conv1d"
USE_ACTIVATIONS = """
struct Math { static float sigmoid(float), multiply_add(float, float, float); };
auto* value = causal_conv1d::activate<Math, float>;
auto* gradient = causal_conv1d::activation_gradient<Math, float>;
"""


def test_the_cpp_files_compile_as_cpp17(tmp_path):
    """The stages `cuda` and `amd` of .ci/run do the same for the .cu files."""
    host = host_toolchain(flags=("-std=c++17", "-fsyntax-only"))
    steps = binding_steps(host, "name", tmp_path)
    for kernels in ("cpu", "cuda"):
        names = [name for name in sources(kernels) if name.endswith(".cpp")]
        steps += steps_for(replace(host, kernels=kernels), names)
    assert any("causal-conv1d/cpu" in step.description for step in steps)
    ninja.run(steps, tmp_path)


@pytest.mark.parametrize(
    ("name", "uses", "count"), [("activation.h", USE_ACTIVATIONS, 2), ("fusion.h", "", 1)]
)
def test_a_new_enumerator_without_its_code_does_not_compile(name, uses, count):
    source = (ROOT / "causal-conv1d" / name).read_text().replace("kCount };", "kNew, kCount };")
    command = (*host_toolchain().cxx, "-fsyntax-only", INCLUDE, "-xc++", "-")
    errors = subprocess.run(command, input=source + uses, capture_output=True, text=True).stderr
    assert len(re.findall("error: .*kNew", errors)) >= count


def test_hipify_translates_each_cu_file_or_says_which_it_did_not(tmp_path, monkeypatch):
    paths = hipify.hipify(manifest.files("rocm"), tmp_path)
    assert all(path.exists() and path.suffix != ".cu" for path in paths.values())
    (tmp_path / "plain.cu").write_text("int answer() { return 42; }\n")
    monkeypatch.setattr(hipify, "ROOT", tmp_path)
    with pytest.raises(BuildError, match=r"leaves plain\.cu unchanged"):
        hipify.hipify(["plain.cu"], tmp_path / "work")
