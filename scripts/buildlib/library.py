"""Builds one backend's extension module and the `_ops.py` that loads it, as kernel-builder does."""

from __future__ import annotations

import hashlib
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from . import ROOT, BuildError, installed_torch, manifest, ninja, write_files
from .toolchain import Toolchain, Words, debian_hint

BACKEND_DEFINES = {
    "cpu": ("-DCPU_KERNEL",),
    "cuda": ("-DCUDA_KERNEL", "-DUSE_CUDA=1"),
    "rocm": ("-DROCM_KERNEL", "-DUSE_ROCM=1"),
}
GPU_FLAGS = {"cpu": "cxx-flags", "cuda": "cuda-flags", "rocm": "hip-flags"}  # Keys of build.toml.
# The AMD interpreter reads only plain code objects, and an old ROCm has no compression.
HUB_ONLY_FLAGS = {"--offload-compress"}

OPS_MODULE = '''"""Written by the build."""

import torch

{libraries}
NVCC_RELEASE: tuple = {release}

ops = torch.ops.{namespace}


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{namespace}::{{op_name}}"
'''


def ops_module(namespace: str, libraries: str, toolchains: Sequence[Toolchain]) -> bytes:
    """The package's `_ops.py`. `libraries` is the statement that imports or lists them."""
    release = max((toolchain.nvcc_release for toolchain in toolchains), default=())
    return OPS_MODULE.format(namespace=namespace, libraries=libraries, release=release).encode()


def module_name(toolchain: Toolchain, work: Path) -> str:
    """Differs between builds, since it is also the namespace of the library's ops."""
    digest = hashlib.sha256(repr((str(work), toolchain.cxx, toolchain.gpu)).encode())
    for name in ["build.toml", *manifest.files(toolchain.kernels)]:
        if not (ROOT / name).is_file():
            raise BuildError(f"build.toml lists {name}, which does not exist")
        digest.update((ROOT / name).read_bytes())
    return f"_{manifest.package_name()}_{toolchain.backend}_{digest.hexdigest()[:8]}"


def binding_flags(backend: str) -> Words:
    major, minor = manifest.stable_abi(backend)
    if (installed_torch.version("torch") or ()) < (major, minor):
        raise BuildError(f"the installed torch is too old: pip install 'torch>={major}.{minor}'")
    python_headers = sysconfig.get_path("include")
    if not Path(python_headers, "Python.h").exists():
        advice = "install Python's headers" + debian_hint("python3-dev")
        raise BuildError(f"no Python.h in {python_headers}: {advice}")
    return (
        f"-DTORCH_TARGET_VERSION=0x{major:02x}{minor:02x}000000000000",
        "-DPy_LIMITED_API=0x03090000",
        "-Igenerated",
        *("-isystem", str(installed_torch.folder() / "include")),
        *("-isystem", python_headers),
    )


def compile_steps(
    toolchain: Toolchain, section: manifest.Section, paths: dict[str, Path], flags: Words = ()
) -> list[ninja.Step]:
    """`paths` has the file to compile for each name in the section's `src`."""
    gpu_flags = section.get(GPU_FLAGS[toolchain.backend], ())
    compilers = {
        ".cpp": (*toolchain.cxx, *section.get("cxx-flags", ())),
        ".cu": (*toolchain.gpu, *(flag for flag in gpu_flags if flag not in HUB_ONLY_FLAGS)),
    }
    steps = []
    for name in section["src"]:
        if compiler := compilers.get(Path(name).suffix):
            source, target = paths[name], Path("objects", f"{name}.o")
            tree = source.parents[name.count("/")]
            command = (
                *compiler,
                *BACKEND_DEFINES[toolchain.backend],
                *flags,
                *(f"-I{tree / folder}" for folder in section.get("include", ())),
                *("-MD", "-MF", f"{target}.d", "-c", str(source), "-o", str(target)),
            )
            steps.append(ninja.Step(name, command, [source], target, Path(f"{target}.d")))
    return steps


def binding_steps(toolchain: Toolchain, name: str, work: Path) -> list[ninja.Step]:
    # The name is in a header and not a flag, so that a new name recompiles one file.
    registration = Path(__file__).with_name("registration.h").read_bytes()
    definition = f"\n#define TORCH_EXTENSION_NAME {name}\n".encode()
    write_files(work, {"generated/registration.h": registration + definition})
    binding = manifest.read()["torch"]
    paths = {source: ROOT / source for source in binding["src"]}
    return compile_steps(toolchain, binding, paths, binding_flags(toolchain.backend))


def build_library(toolchain: Toolchain, work: Path, jobs: int | None = None) -> tuple[str, Path]:
    """Builds in the folder `work`. Returns the module's name and the library."""
    work = work.resolve()
    name = module_name(toolchain, work)
    steps = binding_steps(toolchain, name, work)
    paths = toolchain.prepare(manifest.files(toolchain.kernels), work)
    for section in [] if toolchain.kernel_objects else manifest.kernel_sections(toolchain.kernels):
        steps = compile_steps(toolchain, section, paths) + steps
    objects = [*toolchain.kernel_objects, *(step.output for step in steps)]
    link = ninja.link_step(toolchain.link, objects, "library.so", toolchain.libraries)
    ninja.run([*steps, link], work, jobs)
    return name, work / link.output
