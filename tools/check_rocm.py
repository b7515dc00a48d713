"""Builds for AMD, imports the library and inspects its code objects. Needs no AMD card."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

from buildlib import ROOT, BuildError, manifest, ninja
from buildlib.library import compile_steps
from buildlib.rocm import find_rocm, rocm_toolchain
from buildlib.variant import build_variant
from tools.code_objects import kernels_in
from tools.gpu_library import check_registration

# Torch's own extension builds define these, and kernel-builder doesn't.
NO_HALF = ("-D__HIP_NO_HALF_OPERATORS__=1", "-D__HIP_NO_HALF_CONVERSIONS__=1")


def check_without_half_operators(arch: str, work: Path) -> None:
    """The defines only remove declarations, so it is enough to stop before code generation."""
    # The same pass shows that they are still C++17, which the hub compiles before torch 2.12.
    syntax_only = ("-std=c++17", "-fsyntax-only", "-Wno-unused-command-line-argument")
    toolchain, (section,) = rocm_toolchain([arch]), manifest.kernel_sections("rocm")
    parser = replace(toolchain, gpu=(*toolchain.gpu, *NO_HALF, *syntax_only))
    ninja.run(compile_steps(parser, section, parser.prepare(manifest.files("rocm"), work)), work)
    print("The sources also compile with", *NO_HALF)


def check_code_objects(library: Path, archs: tuple[str, ...]) -> None:
    counts, faults = Counter[str](), []
    for kernel in kernels_in(library):
        counts[kernel.arch] += 1
        faults += [f"{kernel.arch} {kernel.name} {fault}" for fault in kernel.faults()]
    faults += [f"{arch} has no kernel" for arch in archs if not counts[arch]]
    if faults:
        raise BuildError("\n  ".join(["the code objects have faults:", *faults]))
    print(f"No kernel spills to memory or uses scratch, of {dict(counts)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", default=[], help="default: as for build.py")
    parser.add_argument("--out", type=Path, default=ROOT / ".build/check", help="where to build")
    args = parser.parse_args()
    toolchain = rocm_toolchain(args.arch)
    library = check_registration(build_variant(toolchain, args.out), [find_rocm().runtime()])
    check_code_objects(library, toolchain.archs)
    check_without_half_operators(toolchain.archs[0], args.out.resolve() / "no-half")


if __name__ == "__main__":
    main()
