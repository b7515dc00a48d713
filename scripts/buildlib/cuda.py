"""Finds nvcc and chooses the compute capabilities."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from . import BuildError, MissingToolchain, installed_torch, major_minor, output_of
from .toolchain import Toolchain, host_toolchain, listed, release_flags, words_in

ARCH_VARIABLES = ("TORCH_CUDA_ARCH_LIST",)
# Code for x.0 runs on every x.y, so these serve all cards from Volta on.
DEFAULT_CAPABILITIES = ("7.0", "7.5", "8.0", "9.0", "10.0", "11.0", "12.0")
# Names that torch also accepts in TORCH_CUDA_ARCH_LIST.
FAMILIES = {
    "Volta": ["7.0+PTX"],
    "Turing": ["7.5+PTX"],
    "Ampere": ["8.0+PTX"],
    "Ada": ["8.9+PTX"],
    "Hopper": ["9.0+PTX"],
    "Blackwell": ["10.0", "12.0+PTX"],
}


def find_in_toolkit(name: str, package: str) -> Path:
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if (home := os.environ.get(variable)) and Path(home, "bin", name).exists():
            return Path(home, "bin", name)
    from_pypi = [path for each in sys.path for path in Path(each).glob(f"nvidia/cu*/bin/{name}")]
    for candidate in (name, f"/usr/local/cuda/bin/{name}", *from_pypi):
        if found := shutil.which(str(candidate)):
            return Path(found)
    raise MissingToolchain(
        f"no {name}: install the CUDA toolkit, set CUDA_HOME, or for CUDA 13 run\n"
        f"  pip install '{package}'"
    )


def find_nvcc() -> Path:
    return find_in_toolkit("nvcc", "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==13.0.*")


def capabilities_of(nvcc: Path) -> list[str]:
    numbers = re.findall(r"compute_(\d+)\b", output_of(nvcc, "--list-gpu-arch"))
    return [f"{n // 10}.{n % 10}" for n in sorted(set(map(int, numbers)))]


def capabilities_present() -> list[str]:
    try:
        listing = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    except BuildError:
        return []
    return re.findall(r"^\d+\.\d$", listing, re.MULTILINE)


def choose_archs(requested: Sequence[str], known: Sequence[str]) -> list[str]:
    """What was asked for, or else for the cards present, or else for every card."""
    requested = [arch for name in requested for arch in FAMILIES.get(name, [name])]
    for arch in requested:
        match = re.fullmatch(r"(\d+\.\d)[af]?(\+PTX)?", arch)
        if not match or match[1] not in known:
            raise BuildError(
                f"this nvcc cannot build for {arch!r}: choose from {' '.join(known)}, "
                "each with or without +PTX"
            )
    if requested:
        return requested
    # nvcc 13 is reported to miscompile another convolution for 10.3, and 10.0's code runs there.
    present = {"10.0" if each == "10.3" else each for each in capabilities_present()}
    wanted = present if present and present <= set(known) else DEFAULT_CAPABILITIES
    *older, newest = (capability for capability in known if capability in wanted)
    return [*older, f"{newest}+PTX"]


def gencode(arch: str) -> str:
    number = arch.removesuffix("+PTX").replace(".", "")
    code = f"[sm_{number},compute_{number}]" if arch.endswith("+PTX") else f"sm_{number}"
    return f"-gencode=arch=compute_{number},code={code}"


def runtime_folders(nvcc: Path) -> list[Path]:
    """Asks nvcc where its toolkit is, since the one on PATH may be a link or a wrapper."""
    plan = output_of("sh", "-c", '"$0" --dryrun -E -x cu /dev/null 2>&1', nvcc)
    roots = re.findall(r"^#\$ TOP=(.*)$", plan, re.MULTILINE)
    folders = [*re.findall(r'"-L([^"]*)"', plan), *(f"{root}/lib" for root in roots)]
    return [Path(name).resolve() for name in folders if Path(name, "libcudart_static.a").exists()]


def cuda_toolchain(archs: Sequence[str] = ()) -> Toolchain:
    nvcc = find_nvcc()
    host = host_toolchain()
    release = major_minor(output_of(nvcc, "--version").partition("release ")[2])
    if len(release) < 2:
        raise BuildError(f"{nvcc} --version names no release")
    # The runtime is linked in, so the library suits the installed torch whatever nvcc's version.
    major, minor = installed_torch.version("cuda") or release
    if release[0] > major:
        print(f"warning: nvcc {release[0]} needs a newer driver than torch's CUDA {major} does")
    chosen = choose_archs(listed(archs, *ARCH_VARIABLES), capabilities_of(nvcc))
    # CXX may start with a launcher such as ccache, which -ccbin cannot take.
    ccbin = [f"-ccbin={word}" for word in words_in("CXX") if not word.startswith("-")][-1:]
    return replace(
        host,
        backend="cuda",
        kernels="cuda",
        label=f"cu{major}{minor}",
        archs=tuple(chosen),
        nvcc_release=release,
        gpu=(
            str(nvcc),
            *ccbin,
            *release_flags(),
            "-Xcompiler=-fPIC",
            *map(gencode, chosen),
            *words_in("CUDAFLAGS"),
        ),
        libraries=(
            *host.libraries,
            *(f"-L{folder}" for folder in runtime_folders(nvcc)),
            *("-lcudart_static", "-ldl", "-lrt", "-lpthread"),
        ),
    )
