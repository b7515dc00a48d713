"""Builds for AMD, imports the library and inspects its code objects. Needs no AMD card."""

from __future__ import annotations

import argparse
from dataclasses import replace
from pathlib import Path

from buildlib import ROOT, BuildError, exit_on_build_error, manifest, ninja
from buildlib.library import compile_steps
from buildlib.rocm import find_rocm, rocm_toolchain
from buildlib.toolchain import Toolchain
from buildlib.variant import build_variant
from tools.code_objects import Kernel, kernels_in
from tools.gpu_library import check_registration

# Torch's own extension builds define these, and kernel-builder doesn't.
NO_HALF = ("-D__HIP_NO_HALF_OPERATORS__=1", "-D__HIP_NO_HALF_CONVERSIONS__=1")


def check_without_half_operators(toolchain: Toolchain, work: Path, jobs: int | None) -> None:
    """The defines only remove declarations, so it is enough to stop before code generation."""
    # The same pass shows that they are still C++17, which the hub compiles before torch 2.12.
    syntax_only = ("-std=c++17", "-fsyntax-only", "-Wno-unused-command-line-argument")
    parser = replace(toolchain, gpu=(*toolchain.gpu, *NO_HALF, *syntax_only))
    paths = parser.prepare(manifest.files("rocm"), work)
    for section in manifest.kernel_sections("rocm"):
        ninja.run(compile_steps(parser, section, paths), work, jobs)
    print("The sources also compile with", *NO_HALF)


def summary(arch: str, kernels: list[Kernel]) -> str:
    return (
        f"{arch}: {len(kernels)} kernels, with at most "
        f"{max(kernel.registers for kernel in kernels)} vector registers and "
        f"{max(kernel.scalar_spills for kernel in kernels)} scalars kept in vector lanes; "
        f"{sum(k.frame > 0 and not k.touches_scratch for k in kernels)} reserve an unused frame"
    )


def check_code_objects(kernels: list[Kernel], archs: tuple[str, ...]) -> None:
    for arch in archs:
        if not (of_arch := [kernel for kernel in kernels if kernel.arch == arch]):
            raise BuildError(f"the library has no kernel for {arch}")
        print(summary(arch, of_arch))
    if faults := [f"{k.arch} {k.name} {fault}" for k in kernels for fault in k.faults()]:
        raise BuildError("\n  ".join(["some kernels don't fit their registers:", *faults]))
    print("No kernel spills to memory or uses scratch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", default=[], help="default: as for build.py")
    parser.add_argument("--out", type=Path, default=ROOT / ".build/check", help="where to build")
    parser.add_argument("--jobs", type=int, help="compilers to run at once")
    args = parser.parse_args()
    with exit_on_build_error():
        rocm, toolchain = find_rocm(), rocm_toolchain(args.arch)
        variant = build_variant(toolchain, args.out, args.jobs)
        library = check_registration(variant, [rocm.runtime()])
        check_code_objects(kernels_in(library, rocm), toolchain.archs)
        one_arch = rocm_toolchain(toolchain.archs[:1])
        check_without_half_operators(one_arch, args.out.resolve() / "no-half", args.jobs)


if __name__ == "__main__":
    main()
