"""Builds one variant of the kernel in the hub's layout, without Nix and without a GPU.

Honours CXX, CXXFLAGS, LDFLAGS and MAX_JOBS; see docs/building.md for the rest.
"""

import argparse
from pathlib import Path

from buildlib import ROOT, installed_torch
from buildlib.backends import BACKENDS, find_toolchain
from buildlib.variant import build_variant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=BACKENDS, help="default: that of the installed torch")
    parser.add_argument(
        "--arch", nargs="+", action="extend", default=[], help="such as 9.0, 12.0+PTX or gfx942"
    )
    parser.add_argument("--out", type=Path, default=ROOT, help="write to OUT/build/<variant>")
    parser.add_argument("--jobs", type=int, help="compilers to run at once")
    args = parser.parse_args()
    toolchain = find_toolchain(args.backend or installed_torch.backend(), args.arch)
    print(f"Built {build_variant(toolchain, args.out, args.jobs)}")


if __name__ == "__main__":
    main()
