"""Finds a ROCm, or else the cross-toolchain, and chooses the architectures."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from . import BuildError, MissingToolchain, installed_torch, major_minor, manifest, output_of
from .hipify import hipify
from .toolchain import (
    Toolchain,
    Words,
    host_compiler,
    host_toolchain,
    listed,
    release_flags,
    words_in,
)

ARCH_VARIABLES = ("PYTORCH_ROCM_ARCH", "HIP_ARCHITECTURES")
# Before this, HIP's bfloat16 header defines symbols that clash when several files are linked.
OLDEST_HIP = (6, 1)
# As laid out by AMD's installer, by pip, and by a Linux distribution.
COMPILERS = ("llvm/bin/clang++", "lib/llvm/bin/clang++", "bin/hipcc")
SYSTEM_ROCM = "/opt/rocm"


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
        if (path := self.root / "llvm/bin" / name).exists():
            return path
        # The compiler is asked, as its own path may be a wrapper's, such as ccache's.
        if (path := Path(output_of(self.compiler, f"-print-prog-name={name}").strip())).exists():
            return path
        raise MissingToolchain(f"no {name} beside {self.compiler}: install LLVM's tools")

    def runtime(self) -> Path:
        """Torch's own copy comes first: a second runtime would not know torch's streams."""
        for folder in (installed_torch.folder() / "lib", self.root / "lib", self.root / "lib64"):
            if found := sorted(folder.glob("libamdhip64.so*")):
                return found[0]
        raise BuildError(f"no libamdhip64.so under {self.root}: install ROCm's HIP runtime")

    def known_among(self, archs: Sequence[str]) -> list[str]:
        """Those that the compiler can build for."""
        known = []
        empty_file = ("-x", "hip", "-nogpuinc", "-nogpulib", "-fsyntax-only", os.devnull)
        for arch in archs:
            with suppress(BuildError):
                output_of(self.compiler, f"--offload-arch={arch}", *empty_file)
                known.append(arch)
        if unknown := sorted(set(archs) - set(known)):
            print(f"Leaving out {' '.join(unknown)}, which {self.compiler} cannot build for")
        return known

    def archs_present(self) -> list[str]:
        """Asks rocminfo first, as it follows HSA_OVERRIDE_GFX_VERSION like torch does."""
        beside_compiler = self.compiler.resolve().with_name("amdgpu-arch")
        for program in (self.root / "bin/rocminfo", "rocminfo", beside_compiler):
            with suppress(BuildError):
                return re.findall(r"^\s*(?:Name:\s+)?(gfx[0-9a-f]+)\b", output_of(program), re.M)
        return []


def hip_version(root: Path) -> tuple[int, ...]:
    header = root / "include/hip/hip_version.h"
    text = header.read_text() if header.exists() else ""
    return tuple(map(int, re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR) (\d+)", text)))


def installed_rocm() -> Rocm | None:
    hipcc = shutil.which("hipcc")
    roots = (
        os.environ.get("ROCM_PATH"),
        os.environ.get("ROCM_HOME"),
        installed_torch.find_package("_rocm_sdk_core"),
        hipcc and Path(hipcc).resolve().parents[1],
        SYSTEM_ROCM,
    )
    for root in (Path(root) for root in roots if root):
        compiler = next((root / name for name in COMPILERS if (root / name).exists()), None)
        if not compiler or not (version := hip_version(root)):
            continue
        if version < OLDEST_HIP:
            print(f"Passing over the ROCm in {root}: {version[0]}.{version[1]} is too old")
            continue
        # A ROCm from pip keeps its device libraries where clang doesn't look.
        bitcode = root / "lib/llvm/amdgcn/bitcode"
        flags = (f"--rocm-device-lib-path={bitcode}",) if bitcode.is_dir() else ()
        return Rocm(root, compiler, flags)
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
        f"no ROCm {OLDEST_HIP[0]}.{OLDEST_HIP[1]} or newer: install it or set ROCM_PATH; "
        "or, on Debian, run scripts/setup_rocm_cross.sh for a cross-toolchain"
    )


def declared_archs() -> list[str]:
    return [arch for section in manifest.kernel_sections("rocm") for arch in section["rocm-archs"]]


def choose_archs(requested: Sequence[str], rocm: Rocm) -> list[str]:
    """What was asked for, or else for the cards present, or else all that build.toml declares."""
    for arch in requested:
        if not re.fullmatch(r"gfx[0-9a-f]{3,4}(:\w+[+-])*", arch):
            raise BuildError(f"{arch!r} is not an AMD architecture, such as gfx942")
    if requested:
        # Code built without a feature such as :xnack- runs with it on or off.
        return list(dict.fromkeys(arch.partition(":")[0] for arch in requested))
    present, declared = list(dict.fromkeys(rocm.archs_present())), declared_archs()
    # A compiler that knows none is broken, and the build goes on to show its error.
    return rocm.known_among(present) or rocm.known_among(declared) or present or declared


def host_gcc_flags() -> Words:
    """Left to itself clang takes the newest GCC, which may have no C++ headers installed."""
    if any(word.startswith("--gcc-") for word in words_in("HIPFLAGS")):
        return ()
    start_file = Path(output_of(*host_compiler(), "-print-file-name=crtbegin.o").strip())
    return (f"--gcc-install-dir={start_file.parent.resolve()}",) if start_file.is_absolute() else ()


def rocm_toolchain(archs: Sequence[str] = ()) -> Toolchain:
    rocm = find_rocm()
    host = host_toolchain()
    major, minor = installed_torch.version("rocm") or rocm.version()
    chosen = choose_archs(listed(archs, *ARCH_VARIABLES), rocm)
    return replace(
        host,
        backend="rocm",
        kernels="rocm",
        label=f"rocm{major}{minor}",
        archs=tuple(chosen),
        gpu=(
            *(str(rocm.compiler), "-x", "hip", f"--rocm-path={rocm.root}"),
            *rocm.flags,
            *host_gcc_flags(),
            *release_flags(),
            "-fPIC",
            *(f"--offload-arch={arch}" for arch in chosen),
            *words_in("HIPFLAGS"),
        ),
        libraries=(*host.libraries, str(rocm.runtime())),
        prepare=hipify,
    )
