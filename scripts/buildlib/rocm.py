"""Finds a ROCm, or else the cross-toolchain, and chooses the architectures."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from . import BuildError, MissingToolchain, installed_torch, major_minor, manifest
from .hipify import hipify
from .toolchain import Toolchain, Words, host_toolchain, listed, release_flags, words_in

ARCH_VARIABLES = ("PYTORCH_ROCM_ARCH", "HIP_ARCHITECTURES")
OLDEST_HIP = (6, 0)


@dataclass(frozen=True)
class Rocm:
    root: Path
    compiler: Path
    flags: Words = ()

    def version(self) -> tuple[int, ...]:
        """ROCm's own, or else that in the name of the runtime which the library will need."""
        record = self.root / ".info/version"
        if record.exists():
            return major_minor(record.read_text())
        return (*major_minor(self.runtime().resolve().name.partition(".so")[2]), 0)[:2]

    def tool(self, name: str) -> Path:
        """One of LLVM's programs, of the compiler's own version."""
        for folder in (self.root / "llvm/bin", self.compiler.resolve().parent):
            if (folder / name).exists():
                return folder / name
        raise MissingToolchain(f"no {name} beside {self.compiler}: install LLVM's tools")

    def runtime(self) -> Path:
        """Torch's own copy comes first: a second runtime would not know torch's streams."""
        for folder in (installed_torch.folder() / "lib", self.root / "lib", self.root / "lib64"):
            if found := sorted(folder.glob("libamdhip64.so*")):
                return found[0]
        raise BuildError(f"no libamdhip64.so under {self.root}: install ROCm's HIP runtime")


def hip_version(root: Path) -> tuple[int, ...]:
    header = root / "include/hip/hip_version.h"
    text = header.read_text() if header.exists() else ""
    return tuple(map(int, re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) (\d+)", text)))


def installed_rocm() -> Rocm | None:
    roots = [os.environ.get("ROCM_PATH"), os.environ.get("ROCM_HOME"), "/opt/rocm"]
    if hipcc := shutil.which("hipcc"):
        roots.insert(2, str(Path(hipcc).resolve().parents[1]))
    for root in map(Path, filter(None, roots)):
        for compiler in (root / "llvm/bin/clang++", root / "bin/hipcc"):
            if compiler.exists() and hip_version(root) >= OLDEST_HIP:
                return Rocm(root, compiler)
    return None


def cross_toolchain() -> Rocm | None:
    """What scripts/setup_rocm_cross.sh assembles."""
    root = Path(os.environ.get("ROCM_CROSS") or Path.home() / ".cache/causal-conv1d/rocm-cross")
    compiler, version = shutil.which("clang++-22"), hip_version(root)
    if not compiler or not version:
        return None
    flags = (
        f"--hip-version={version[0]}.{version[1]}.0",
        f"--rocm-device-lib-path={root}/lib/amdgcn/bitcode",
    )
    return Rocm(root, Path(compiler), flags)


def find_rocm() -> Rocm:
    if rocm := installed_rocm() or cross_toolchain():
        return rocm
    raise MissingToolchain(
        f"no ROCm {OLDEST_HIP[0]} or newer: install it or set ROCM_PATH; "
        "or, on Debian, run scripts/setup_rocm_cross.sh for a cross-toolchain"
    )


def choose_archs(requested: Sequence[str]) -> list[str]:
    """What was asked for, or else all that build.toml declares."""
    for arch in requested:
        if not re.fullmatch(r"gfx[0-9a-f]{3,4}(:\w+[+-])*", arch):
            raise BuildError(f"{arch!r} is not an AMD architecture, such as gfx942")
    declared = (arch for s in manifest.kernel_sections("rocm") for arch in s["rocm-archs"])
    # Code built without a feature such as :xnack- runs with it on or off.
    return list(dict.fromkeys(arch.partition(":")[0] for arch in requested or declared))


def rocm_toolchain(archs: Sequence[str] = ()) -> Toolchain:
    rocm = find_rocm()
    host = host_toolchain()
    major, minor = installed_torch.version("rocm") or rocm.version()
    chosen = choose_archs(listed(archs, *ARCH_VARIABLES))
    return replace(
        host,
        backend="rocm",
        kernels="rocm",
        label=f"rocm{major}{minor}",
        archs=tuple(chosen),
        gpu=(
            *(str(rocm.compiler), "-x", "hip", f"--rocm-path={rocm.root}"),
            *rocm.flags,
            *release_flags(),
            "-fPIC",
            *(f"--offload-arch={arch}" for arch in chosen),
            *words_in("HIPFLAGS"),
        ),
        gpu_flags_key="hip-flags",
        libraries=(*host.libraries, str(rocm.runtime())),
        prepare=hipify,
    )
