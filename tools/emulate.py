"""Runs the GPU kernels' tests with no GPU, on the host, under AddressSanitizer and UBSan.

Needs Linux on x86-64 and clang with its sanitizer runtime. Other arguments go to pytest.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from buildlib import ROOT, MissingToolchain, exit_on_build_error, manifest, output_of
from buildlib.toolchain import Toolchain, host_toolchain
from buildlib.variant import build_variant

EMULATOR = ROOT / "tools/emulator"
# Wave size (32 gets Hopper's tuning and 64 CDNA's), SMs, and thread order (-1 runs the last first).
# Each pair of values is here.
CARDS = ("32,2,1", "64,2,-1", "32,132,-1", "64,304,1")
CHECKS = (
    "-fsanitize=address,alignment,array-bounds,integer-divide-by-zero,shift,signed-integer-overflow",
    "-fno-sanitize-recover=all",
    "-ftrivial-auto-var-init=pattern",  # An unset float is NaN.
    *("-mllvm", "-asan-stack=0"),  # It can't follow fibers; array-bounds guards local arrays.
)
# The plans are .cpp files, as is the binding, which AddressSanitizer would make slow to build.
PLAN_CHECKS = (
    "-fsanitize=integer-divide-by-zero,shift,signed-integer-overflow",
    "-fno-sanitize-recover=all",
)
# Unrolling would take most of the build's time.
QUICK_BUILD = (
    "-O1",
    "-gline-tables-only",
    "-mllvm",
    "-pragma-unroll-threshold=0",
    "-Wno-pass-failed",
)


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
    device, layout = EMULATOR / "device.cpp", EMULATOR / "shared.ld"
    digest = hashlib.sha256(device.read_bytes() + layout.read_bytes()).hexdigest()
    return replace(
        host,
        kernels="cuda",
        cxx=(*host.cxx, *QUICK_BUILD, *PLAN_CHECKS),
        gpu=(*host.cxx, *QUICK_BUILD, *CHECKS, shims, "-include", "cuda_runtime.h", "-x", "c++"),
        # The link compiles device.cpp, and the digest makes it run again after an edit.
        link=(
            *host.cxx,
            *host.link[1:],
            shims,
            f"-DDIGEST={digest}",
            str(device),
            f"-Wl,-T,{layout}",
        ),
    )


def environment(runtime: str, card: str) -> dict[str, str]:
    return {
        **os.environ,
        "EMULATED_GPU": card,
        "HOST_EMULATOR": "1",
        # The runtime looks for the C++ library's `throw` as it starts.
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": (
            "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16:allocator_may_return_null=1"
        ),
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "OMP_NUM_THREADS": "1",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--card", action="append", help=f"default: each of {' '.join(CARDS)}")
    parser.add_argument("--out", type=Path, default=ROOT / ".build/emulator")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, len(CARDS)))
    args, pytest_args = parser.parse_known_args()
    with exit_on_build_error():
        clang, runtime = find_clang()
        build_variant(emulator_toolchain(clang), args.out, args.jobs)
    local = {
        "LOCAL_KERNELS": f"{manifest.read()['general']['hub']['repo-id']}={args.out.resolve()}"
    }

    def passes(card: str) -> bool:
        # Pytest's usual capture would lose a sanitizer's last words.
        command = (sys.executable, "-m", "pytest", "-q", "--capture=sys", *pytest_args)
        result = subprocess.run(
            command,
            cwd=ROOT,
            env={**environment(runtime, card), **local},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(f"Emulated card {card}\n{result.stdout}", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(args.jobs) as pool:
        results = list(pool.map(passes, args.card or CARDS))
    sys.exit(0 if all(results) else "the emulated kernels failed")


if __name__ == "__main__":
    main()
