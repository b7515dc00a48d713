"""How to compile and link one library, and the host's C++ compiler."""

import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import ROOT, BuildError, MissingToolchain, installed_torch

Words = tuple[str, ...]


def release_flags() -> Words:
    """What kernel-builder gives every compiler. It takes the C++ standard from torch."""
    standard = 20 if (installed_torch.version("torch") or ()) >= (2, 12) else 17
    return (f"-std=c++{standard}", "-O3", "-DNDEBUG")


def sources_in_place(names: Sequence[str], work: Path) -> dict[str, Path]:
    return {name: ROOT / name for name in names}


@dataclass(frozen=True)
class Toolchain:
    backend: str  # What the library registers as: "cpu", "cuda" or "rocm".
    kernels: str  # The backend whose [kernel] sections it compiles.
    label: str  # In the variant's name, such as "cu130".
    cxx: Words  # Compiles a .cpp file, less the includes, defines and file names.
    link: Words  # Precedes the objects.
    libraries: Words  # Follows the objects.
    gpu: Words = ()  # Compiles a .cu file.
    archs: Words = ()
    nvcc_release: tuple[int, ...] = ()  # The loader checks the driver against it.
    machine: str = platform.machine().replace("arm64", "aarch64")
    # Maps the names in [kernel] sections to the files to compile, given a folder to work in.
    prepare: Callable[[Sequence[str], Path], dict[str, Path]] = sources_in_place
    kernel_objects: tuple[Path, ...] = ()  # If given, these are linked in place of the kernels.


def words_in(variable: str) -> Words:
    return tuple(shlex.split(os.environ.get(variable, "")))


def listed(given: Sequence[str], *variables: str) -> list[str]:
    """The command line's items, or else those of the first variable that is set."""
    for text in (" ".join(given), *(os.environ.get(name, "") for name in variables)):
        if items := re.findall(r"[^\s,;]+", text):
            return list(dict.fromkeys(items))
    return []


def debian_hint(package: str) -> str:
    return f" (on Debian or Ubuntu, apt install {package})" if sys.platform == "linux" else ""


def host_compiler() -> Words:
    if chosen := words_in("CXX"):
        if not shutil.which(chosen[0]):
            raise BuildError(f"CXX is {chosen[0]}, which is not a program")
        return chosen
    if sys.platform == "win32":
        raise MissingToolchain("the native libraries don't build on Windows: use WSL to get them")
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return (found,)
    advice = "install g++ or clang++" + debian_hint("g++")
    if sys.platform == "darwin":
        advice = "run xcode-select --install"
    raise MissingToolchain(f"no C++ compiler: {advice}, or set CXX")


def host_toolchain(compiler: Words = (), flags: Words = ()) -> Toolchain:
    """The CPU backend's toolchain. `flags` go to compiler and linker alike, as sanitizers need."""
    compiler = compiler or host_compiler()
    if sys.platform == "darwin":
        link_options = ("-undefined", "dynamic_lookup")
    else:
        # A GPU symbol of torch is reached through libtorch, which nothing else here refers to.
        link_options = ("-Wl,--no-as-needed", "-Wl,--exclude-libs,ALL")
    return Toolchain(
        backend="cpu",
        kernels="cpu",
        label="cpu",
        cxx=(*compiler, *release_flags(), "-fPIC", "-Wall", *words_in("CXXFLAGS"), *flags),
        link=(*compiler, "-shared", *link_options, *words_in("LDFLAGS"), *flags),
        libraries=(f"-L{installed_torch.folder() / 'lib'}", "-ltorch", "-ltorch_cpu"),
    )
