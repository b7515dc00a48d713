"""Builds tools/amd_interpreter, and a variant whose AMD kernels run on it, with CPU tensors."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from buildlib import ROOT, BuildError, manifest, ninja
from buildlib.library import build_library
from buildlib.rocm import find_rocm, host_gcc_flags, rocm_toolchain
from buildlib.toolchain import host_toolchain
from buildlib.variant import build_variant, work_folder

SOURCES = ROOT / "tools/amd_interpreter"
# Its fused products must be the kernel's own.
FLAGS = ("-std=c++23", "-O2", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-Wall")


def build_runtime(work: Path, jobs: int | None = None) -> Path:
    """Returns the library that stands in for HIP's."""
    rocm = find_rocm()
    clang = (str(rocm.tool("clang++")), *host_gcc_flags(), *FLAGS, "-fPIC")
    hip = ("-D__HIP_PLATFORM_AMD__", "-isystem", str(rocm.root / "include"))
    steps = []
    for source in sorted(SOURCES.glob("*.cpp")):
        target = Path(f"{source.stem}.o")
        command = (*clang, *hip, "-MD", "-MF", f"{target}.d", "-c", str(source), "-o", str(target))
        steps.append(ninja.Step(source.name, command, [source], target, Path(f"{target}.d")))
    library, objects = Path("libamd_interpreter.so"), [step.output for step in steps]
    link = (*clang, "-shared", "-Wl,-Bsymbolic", *map(str, objects), "-o", str(library))
    ninja.run([*steps, ninja.Step(f"link {library}", link, objects, library)], work, jobs)
    return work / library


def kernel_objects(arch: str, out: Path, jobs: int | None, compile: bool) -> tuple[Path, ...]:
    """The ROCm build's own objects, with their launch plans and code objects."""
    toolchain = rocm_toolchain([arch])
    work = work_folder(toolchain, out)
    if compile:
        build_library(toolchain, work, jobs)
    names = (name for section in manifest.kernel_sections("rocm") for name in section["src"])
    objects = tuple(work / f"objects/{name}.o" for name in names if name.endswith((".cu", ".cpp")))
    if not all(path.exists() for path in objects):
        raise BuildError(f"{out} holds no ROCm build of these sources")
    return objects


def build_interpreted(arch: str, out: Path, reuse: Path | None, jobs: int | None) -> None:
    """Links the ROCm build's kernels to the CPU's binding. HIP's symbols stay undefined."""
    objects = kernel_objects(arch, reuse or out, jobs, compile=not reuse)
    build_variant(replace(host_toolchain(), kernels="rocm", kernel_objects=objects), out, jobs)


def environment(runtime: Path, arch: str, units: int = 0, order: int = 1) -> dict[str, str]:
    """For a process that launches kernels. 0 units are as many as the real card has."""
    return {
        **os.environ,
        "LD_PRELOAD": str(runtime),
        "EMULATED_GPU": f"{arch},{units},{order}",
        "AMD_LLVM": str(find_rocm().tool("llvm-objdump").parent),
        "OMP_NUM_THREADS": "1",
    }
