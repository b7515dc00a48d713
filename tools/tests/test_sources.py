"""The sources get through kernel-builder's steps: hipify, and C++17 before torch 2.12."""

import re
import subprocess
from dataclasses import replace

import pytest

from buildlib import ROOT, BuildError, hipify, manifest, ninja
from buildlib.library import binding_steps, compile_steps
from buildlib.toolchain import host_toolchain


def test_the_cpp_files_compile_as_cpp17(tmp_path):
    """tools/check_rocm.py does the same for the .cu files."""
    host = host_toolchain()
    parser = replace(host, cxx=(*host.cxx, "-std=c++17", "-fsyntax-only"))
    steps = binding_steps(parser, "name", tmp_path)
    for section in (*manifest.kernel_sections("cpu"), *manifest.kernel_sections("cuda")):
        paths = {name: ROOT / name for name in section["src"] if name.endswith(".cpp")}
        steps += compile_steps(parser, {**section, "src": paths}, paths)
    assert any("causal-conv1d/cpu" in step.description for step in steps)
    ninja.run(steps, tmp_path)


def test_an_activation_without_code_does_not_compile(tmp_path):
    header = (
        (ROOT / "causal-conv1d/activation.h").read_text().replace("kCount };", "kNew, kCount };")
    )
    (tmp_path / "new.cpp").write_text(f"""{header}
        using namespace causal_conv1d;
        struct Math {{ static float sigmoid(float), multiply_add(float, float, float); }};
        auto *value = activate<Math, float>;
        auto *gradient = activation_gradient<Math, float>;
    """)
    command = (
        *host_toolchain().cxx,
        "-fsyntax-only",
        f"-I{ROOT}/causal-conv1d",
        tmp_path / "new.cpp",
    )
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert len(re.findall("error: .*kNew", errors)) == 2


def test_a_fusion_without_a_row_does_not_compile():
    header = (ROOT / "causal-conv1d/fusion.h").read_text().replace("kCount };", "kNew, kCount };")
    command = (*host_toolchain().cxx, "-fsyntax-only", f"-I{ROOT}/causal-conv1d", "-xc++", "-")
    errors = subprocess.run(command, input=header, capture_output=True, text=True).stderr
    assert re.search("error: .*kNew", errors)


def test_hipify_translates_each_cu_file_and_leaves_the_rest(tmp_path):
    for name, path in hipify.hipify(manifest.files("rocm"), tmp_path).items():
        if name.endswith(".cu"):
            assert path.suffix == ".hip" and path.exists()
        else:
            assert path.read_bytes() == (ROOT / name).read_bytes()


def test_a_cu_file_that_hipify_leaves_unchanged_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "plain.cu").write_text("int answer() { return 42; }\n")
    monkeypatch.setattr(hipify, "ROOT", tmp_path)
    with pytest.raises(BuildError, match=r"leaves plain\.cu unchanged"):
        hipify.hipify(["plain.cu"], tmp_path / "work")
