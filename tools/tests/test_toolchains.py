"""Which compilers, architectures and backends the build chooses."""

import os
import sys

import pytest

from buildlib import BuildError, MissingToolchain, cuda, installed_torch, ninja, rocm
from buildlib.backends import find_toolchain, wheel_toolchains

NVCC_13 = ["7.5", "8.0", "8.6", "8.9", "9.0", "10.0", "11.0", "12.0", "12.1"]
VARIABLES = (
    *("CAUSAL_CONV1D_BACKENDS", "CXX", "CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "ROCM_HOME"),
    "HIPFLAGS",
    *cuda.ARCH_VARIABLES,
    *rocm.ARCH_VARIABLES,
)


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def options(command, prefix):
    return [word.removeprefix(prefix) for word in command if word.startswith(prefix)]


@pytest.fixture(autouse=True)
def install_torch(tmp_path, monkeypatch):
    """Starts each test with a CPU torch, no card and no settings."""

    def install(**versions):
        facts = {"__version__": "2.10.0", **versions}
        write(tmp_path / "torch/version.py", "".join(f"{k} = {v!r}\n" for k, v in facts.items()))

    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(installed_torch, "find", lambda: tmp_path / "torch")
    monkeypatch.setattr(cuda, "capabilities_present", list)
    install()
    return install


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    archs = " ".join(f"compute_{name.replace('.', '')}" for name in NVCC_13)
    write(tmp_path / "cuda/bin/nvcc", f"#!/bin/sh\necho release 13.1, {archs}\n")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    return tmp_path / "cuda/bin/nvcc"


def mock_rocm(root, version=(7, 2), llvm="llvm"):
    write(root / llvm / "bin/clang++", "#!/bin/sh\n")
    write(root / "lib/libamdhip64.so.7")
    write(root / ".info/version", "{}.{}.1-43\n".format(*version))
    header = "#define HIP_VERSION_MAJOR {}\n#define HIP_VERSION_MINOR {}\n"
    write(root / "include/hip/hip_version.h", header.format(*version))
    plug_in(root)
    return root


def plug_in(root, *cards):
    """Has the ROCm's rocminfo list a processor and these cards."""
    listing = "Agent 1\n  Name:    AMD RYZEN AI MAX+ 395\n" + "".join(
        f"Agent\n  Name:    {card}    \n  ISA 1\n    Name:    amdgcn-amd-amdhsa--gfx11-generic\n"
        for card in cards
    )
    write(root / "bin/rocminfo", f"#!/bin/sh\necho '{listing}'\n")


@pytest.fixture
def real_rocm(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "rocm"))
    return mock_rocm(tmp_path / "rocm")


@pytest.mark.parametrize(
    ("variable", "present", "expected"),
    [
        ("", [], ("7.5", "8.0", "9.0", "10.0", "11.0", "12.0+PTX")),
        ("", ["9.0", "8.6", "9.0"], ("8.6", "9.0+PTX")),
        ("", ["10.3"], ("10.0+PTX",)),
        ("8.0;9.0a 12.0+PTX", ["8.6"], ("8.0", "9.0a", "12.0+PTX")),
        ("Hopper", [], ("9.0+PTX",)),
    ],
)
def test_cuda_architectures(nvcc, monkeypatch, variable, present, expected):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", variable)
    monkeypatch.setattr(cuda, "capabilities_present", lambda: present)
    assert find_toolchain("cuda").archs == expected
    assert options(find_toolchain("cuda", ["8.0", "8.9+PTX"]).gpu, "-gencode=") == [
        "arch=compute_80,code=sm_80",
        "arch=compute_89,code=[sm_89,compute_89]",
    ]


@pytest.mark.parametrize(("torch", "standard"), [("2.11.0", 17), ("2.12.0+cu130", 20)])
def test_the_cpp_standard_is_the_hubs(nvcc, real_rocm, install_torch, torch, standard):
    install_torch(__version__=torch)
    commands = [find_toolchain("cpu").cxx, find_toolchain("cuda").gpu, find_toolchain("rocm").gpu]
    for command in commands:
        assert options(command, "-std=c++") == [str(standard)]


@pytest.mark.parametrize("variable", rocm.ARCH_VARIABLES)
def test_rocm_architectures(real_rocm, monkeypatch, variable):
    assert len(find_toolchain("rocm").archs) == 14
    plug_in(real_rocm, *["gfx1100", "gfx1036"] * 4)  # build.toml lacks the second.
    assert find_toolchain("rocm").archs == ("gfx1100", "gfx1036")
    monkeypatch.setenv(variable, "gfx90a:xnack-;gfx90a:xnack+,gfx1151")
    assert find_toolchain("rocm").archs == ("gfx90a", "gfx1151")
    assert find_toolchain("rocm", ["gfx942"]).archs == ("gfx942",)


def test_amdgpu_arch_names_the_cards_where_rocminfo_fails(real_rocm, tmp_path, monkeypatch):
    write(real_rocm / "bin/rocminfo", "#!/bin/sh\nexit 1\n")
    write(real_rocm / "llvm/bin/amdgpu-arch", "#!/bin/sh\necho gfx90a:sramecc+:xnack-\n")
    monkeypatch.setenv("PATH", f"{real_rocm}/bin:{os.environ['PATH']}")
    assert find_toolchain("rocm").archs == ("gfx90a",)


def test_an_older_rocm_leaves_out_the_cards_that_it_does_not_know(real_rocm, capsys):
    write(real_rocm / "llvm/bin/clang++", '#!/bin/sh\ncase "$*" in *gfx12*) exit 1 ;; esac\n')
    assert set(rocm.declared_archs()) - set(find_toolchain("rocm").archs) == {"gfx1200", "gfx1201"}
    assert "Leaving out gfx1200 gfx1201" in capsys.readouterr().out
    plug_in(real_rocm, "gfx1201", "gfx1100")
    assert find_toolchain("rocm").archs == ("gfx1100",)


def test_a_wheel_finds_a_rocm_from_pip(tmp_path, monkeypatch, install_torch):
    root = mock_rocm(tmp_path / "site/_rocm_sdk_core", llvm="lib/llvm")
    write(root / "__init__.py")
    write(root / "lib/llvm/amdgcn/bitcode/ocml.bc")
    monkeypatch.syspath_prepend(root.parent)
    install_torch(hip="7.2")
    _, toolchain = wheel_toolchains()
    assert f"--rocm-device-lib-path={root}/lib/llvm/amdgcn/bitcode" in toolchain.gpu
    assert toolchain.gpu[0] == str(root / "lib/llvm/bin/clang++")
    assert toolchain.libraries[-1] == str(root / "lib/libamdhip64.so.7")
    write(tmp_path / "torch/lib/libamdhip64.so")  # Torch's own runtime comes first.
    assert find_toolchain("rocm").libraries[-1] == str(tmp_path / "torch/lib/libamdhip64.so")


def test_rocm_must_be_6_1_or_newer(real_rocm, monkeypatch, capsys):
    mock_rocm(real_rocm, (6, 1))
    assert rocm.find_rocm().root == real_rocm
    mock_rocm(real_rocm, (6, 0))
    monkeypatch.setattr(rocm, "SYSTEM_ROCM", real_rocm)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MissingToolchain, match=r"no ROCm 6\.1 or newer"):
        rocm.find_rocm()
    assert f"{real_rocm}: 6.0 is too old" in capsys.readouterr().out


def test_rocms_clang_takes_the_host_compilers_cpp_library(real_rocm, tmp_path, monkeypatch):
    write(tmp_path / "g++", f"#!/bin/sh\necho {tmp_path}/bin/../lib/gcc/13/crtbegin.o\n")
    monkeypatch.setenv("CXX", str(tmp_path / "g++"))
    assert options(find_toolchain("rocm").gpu, "--gcc-") == [f"install-dir={tmp_path}/lib/gcc/13"]
    monkeypatch.setenv("HIPFLAGS", "--gcc-toolchain=/opt/gcc")
    assert options(find_toolchain("rocm").gpu, "--gcc-") == ["toolchain=/opt/gcc"]


@pytest.mark.parametrize(
    ("backend", "arch", "message"),
    [
        ("cuda", "7.0", "'7.0'.* 7.5 8.0"),
        ("rocm", "9.0", "'9.0'.*gfx942"),
        ("cpu", "9.0", "--arch"),
    ],
)
def test_a_wrong_architecture_is_named(nvcc, real_rocm, backend, arch, message):
    with pytest.raises(BuildError, match=message):
        find_toolchain(backend, [arch])


def test_a_variant_is_named_so_that_the_installed_torch_loads_it(nvcc, real_rocm, install_torch):
    assert (find_toolchain("cuda").label, find_toolchain("rocm").label) == ("cu131", "rocm72")
    install_torch(cuda="13.0")
    assert find_toolchain("cuda").label == "cu130"
    install_torch(hip="7.15.1", rocm="10.0.0")
    assert find_toolchain("rocm").label == "rocm100"


def test_windows_gets_no_native_library(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert wheel_toolchains() == []


@pytest.mark.parametrize(
    ("torch", "variables", "expected"),
    [
        ({}, {}, ["cpu"]),
        ({"cuda": "13.0"}, {}, ["cpu", "cuda"]),
        ({"hip": "7.2"}, {}, ["cpu", "rocm"]),
        ({"hip": "7.2"}, {"TORCH_CUDA_ARCH_LIST": "9.0"}, ["cpu", "rocm"]),
        ({}, {"TORCH_CUDA_ARCH_LIST": "9.0"}, ["cpu", "cuda"]),
        ({}, {"HIP_ARCHITECTURES": "gfx942"}, ["cpu", "rocm"]),
        ({}, {"CAUSAL_CONV1D_BACKENDS": "cuda,rocm"}, ["cuda", "rocm"]),
        ({"cuda": "13.0"}, {"CAUSAL_CONV1D_BACKENDS": "none"}, []),
    ],
)
def test_a_wheels_backends(nvcc, real_rocm, install_torch, monkeypatch, torch, variables, expected):
    install_torch(**torch)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [toolchain.backend for toolchain in wheel_toolchains()] == expected


def test_a_wheel_passes_over_an_absent_nvcc(real_rocm, install_torch, monkeypatch):
    which = cuda.shutil.which
    monkeypatch.setattr(cuda.shutil, "which", lambda n: None if n.endswith("nvcc") else which(n))
    install_torch(cuda="13.0")
    assert [toolchain.backend for toolchain in wheel_toolchains()] == ["cpu", "rocm"]
    monkeypatch.setattr(rocm, "installed_rocm", lambda: None)
    assert [toolchain.backend for toolchain in wheel_toolchains()] == ["cpu"]
    monkeypatch.setenv("CAUSAL_CONV1D_BACKENDS", "cpu cuda")  # A named backend is required.
    with pytest.raises(MissingToolchain, match="nvcc"):
        wheel_toolchains()


def test_a_broken_nvcc_stops_a_wheel(nvcc, install_torch):
    install_torch(cuda="13.0")
    write(nvcc, "#!/bin/sh\necho cannot find cicc >&2\nexit 1\n")
    with pytest.raises(BuildError, match="cannot find cicc"):
        wheel_toolchains()


def test_only_what_changed_is_rebuilt(tmp_path):
    work = tmp_path / "a $pace"
    source, header = work / "source.cpp", work / "header.h"
    write(source, '#include "header.h"\n')
    write(header)
    command = ["c++", "-MD", "-MF", "out.d", "-c", str(source), "-o", "out.o"]
    step = ninja.Step("compile", command, [source], work / "out.o", work / "out.d")

    def build():
        ninja.run([step], work)
        return step.output.stat().st_mtime_ns

    first = build()
    assert build() == first
    write(header, "int added;\n")
    assert build() > first
