"""Runs the GPU kernels' tests with no GPU, on the host, under AddressSanitizer and UBSan.

Needs Linux on x86-64 and clang with its sanitizer runtime. Other arguments go to pytest.
"""

import argparse
import hashlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

from buildlib import ROOT, MissingToolchain, output_of
from buildlib.toolchain import Toolchain, host_toolchain
from buildlib.variant import build_variant
from tools.common import run_pytest, sanitizer_variables

EMULATOR = ROOT / "tools/emulator"
# Wave size (32 gets Hopper's tuning and 64 CDNA's), SMs, and thread order (-1 runs the last first).
# Each pair of values is here.
CARDS = ("32,2,1", "64,2,-1", "32,132,-1", "64,304,1")
# The plans get only these, as AddressSanitizer would make the binding beside them slow to build.
ARITHMETIC_CHECKS = (
    "-fsanitize=integer-divide-by-zero,shift,signed-integer-overflow",
    "-fno-sanitize-recover=all",
)
MEMORY_CHECKS = (
    "-fsanitize=address,alignment,array-bounds",
    "-ftrivial-auto-var-init=pattern",  # An unset float is NaN.
    *("-mllvm", "-asan-stack=0"),  # It can't follow fibers; array-bounds guards local arrays.
)
# Unrolling would take most of the build's time.
NO_UNROLLING = ("-mllvm", "-pragma-unroll-threshold=0", "-Wno-pass-failed")


def find_clang() -> tuple[str, str]:
    """The compiler and its AddressSanitizer runtime."""
    for name in ("clang++", *(f"clang++-{version}" for version in range(30, 14, -1))):
        if shutil.which(name):
            for runtime in ("libclang_rt.asan-x86_64.so", "libclang_rt.asan.so"):
                if os.path.isabs(path := output_of(name, f"-print-file-name={runtime}").strip()):
                    return name, path
    raise MissingToolchain("no clang with sanitizers: apt install clang-22 libclang-rt-22-dev")


def emulator_toolchain(clang: str) -> Toolchain:
    host = host_toolchain((clang,))
    shims = f"-I{EMULATOR / 'include'}"
    device, layout, card = (EMULATOR / name for name in ("device.cpp", "shared.ld", "card.h"))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, (device, layout, card)))).hexdigest()
    cxx = (*host.cxx, "-O1", "-gline-tables-only", *NO_UNROLLING, *ARITHMETIC_CHECKS)
    gpu = (*cxx, *MEMORY_CHECKS, shims, "-include", "cuda_runtime.h", "-x", "c++")
    # The link compiles device.cpp, and the digest makes it run again after an edit.
    link = (*host.cxx, *host.link[1:], shims, f"-DDIGEST={digest}", str(device), f"-Wl,-T,{layout}")
    return replace(host, kernels="cuda", cxx=cxx, gpu=gpu, link=link)


def variables(runtime: str, card: str) -> dict[str, str]:
    emulator = {"EMULATED_GPU": card, "HOST_EMULATOR": "1", "OMP_NUM_THREADS": "1"}
    return emulator | sanitizer_variables(runtime)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--card", action="append", help=f"default: each of {' '.join(CARDS)}")
    parser.add_argument("--out", type=Path, default=ROOT / ".build/emulator")
    args, pytest_args = parser.parse_known_args()
    clang, runtime = find_clang()
    build_variant(emulator_toolchain(clang), args.out)
    for card in args.card or CARDS:
        print(f"Emulated card {card}", flush=True)
        run_pytest(args.out, variables(runtime, card), *pytest_args)


if __name__ == "__main__":
    main()
