"""Builds for AMD, imports the library and inspects its code objects. Needs no AMD card."""

import argparse
from collections import Counter
from pathlib import Path

from buildlib import ROOT, BuildError
from buildlib.rocm import find_rocm, rocm_toolchain
from buildlib.variant import build_variant
from tools.code_objects import kernels_in
from tools.gpu_library import check_registration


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


if __name__ == "__main__":
    main()
