"""Checks the CPU backend beyond the usual tests, on x86-64 Linux with GCC.

levels      runs the tests with each instruction set that this machine has
sanitizers  runs them under AddressSanitizer and UBSan
aarch64     cross-compiles, looks for NEON code, and under qemu compares its results with ours
            (apt install g++-aarch64-linux-gnu qemu-user)
"""

from __future__ import annotations

import argparse
import os
import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from buildlib import ROOT, BuildError, exit_on_build_error, manifest, ninja, output_of
from buildlib.library import compile_steps
from buildlib.toolchain import Toolchain, host_toolchain
from buildlib.variant import build_variant, work_folder

LEVELS = ["default", "avx2", "avx512"]  # as ATEN_CPU_CAPABILITY names them
TESTS = [
    "tests/backends/test_cpu.py",
    "tests/numerics/test_cases.py",
    "tests/numerics/test_isolation.py",
    "tests/serving/test_draft_indices.py",
]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
DRIVER = "tools/cpu/dump_results.cpp"
CROSS = "aarch64-linux-gnu-"


def run_tests(out: Path, tests: list[str], **variables: str) -> None:
    """Once for each level that this machine has."""
    variables["LOCAL_KERNELS"] = f"{manifest.read()['general']['hub']['repo-id']}={out}"
    # Pytest's usual capture would lose a sanitizer's last words.
    command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *tests]
    command += ["-m", "not (gpu or pytorch or large)"]
    for level in LEVELS[: LEVELS.index(torch.backends.cpu.get_cpu_capability().lower()) + 1]:
        print(f"Level {level}", flush=True)
        environment = {**os.environ, **variables, "ATEN_CPU_CAPABILITY": level}
        if subprocess.run(command, cwd=ROOT, env=environment).returncode != 0:
            raise BuildError(f"the tests failed at level {level}")


def check_levels(out: Path, jobs: int | None) -> None:
    build_variant(host_toolchain(), out / "plain", jobs)
    run_tests(
        out / "plain",
        [*TESTS, "tests/numerics/test_streaming.py", "tests/serving/test_speculation.py"],
    )


def check_sanitizers(out: Path, jobs: int | None) -> None:
    checks = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1")
    # The shell appends -O1, as build.toml's -O3 takes minutes to compile with the checks.
    toolchain = host_toolchain(("sh", "-c", 'g++ "$@" -O1', "g++"), checks)
    build_variant(toolchain, out / "sanitized", jobs)
    runtime = output_of("g++", "-print-file-name=libasan.so").strip()
    # The runtime looks for the C++ library's `throw` as it starts.
    preload = f"{runtime} libstdc++.so.6"
    options = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16"
    run_tests(out / "sanitized", TESTS, LD_PRELOAD=preload, ASAN_OPTIONS=options)


def build_driver(toolchain: Toolchain, out: Path, jobs: int | None) -> Path:
    """Reuses the objects of the variant that was built in `out`."""
    (section,) = manifest.kernel_sections("cpu")
    section = {**section, "src": [*section["src"], DRIVER]}
    steps = compile_steps(toolchain, section, {name: ROOT / name for name in section["src"]})
    objects = [step.output for step in steps]
    link = (toolchain.cxx[0], "-static", *map(str, objects), "-o", "driver")
    work = work_folder(toolchain, out)
    ninja.run([*steps, ninja.Step("link driver", link, objects, Path("driver"))], work, jobs)
    return work / "driver"


def results_of(*command: str | Path) -> Iterator[torch.Tensor]:
    data, at = bytearray(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout), 0
    while at < len(data):
        dtype, count = struct.unpack_from("<qq", data, at)
        result = torch.frombuffer(data, dtype=DTYPES[dtype], count=count, offset=at + 16).clone()
        at += 16 + result.nbytes
        yield result


def check_aarch64(out: Path, jobs: int | None) -> None:
    output_of(f"{CROSS}g++", "--version")
    cross = replace(host_toolchain((f"{CROSS}g++",)), machine="aarch64", libraries=())
    (library,) = build_variant(cross, out / "plain", jobs).glob("*.so")
    code = output_of(f"{CROSS}objdump", "--disassemble", library)
    for instruction in ("fmla", "fdiv"):  # the taps, and the sigmoid
        if not re.search(rf"{instruction}\s+v\d+\.4s", code):
            raise BuildError(f"the aarch64 library has no vector {instruction}")

    theirs = list(results_of("qemu-aarch64", build_driver(cross, out / "plain", jobs)))
    ours = list(results_of(build_driver(host_toolchain(), out / "plain", jobs)))
    if not 0 < len(ours) == len(theirs):
        raise BuildError(f"aarch64 gave {len(theirs)} tensors, and this machine {len(ours)}")
    for got, want in zip(theirs, ours):
        tolerance = 2e-5 * want.abs().max().item()
        torch.testing.assert_close(got, want, rtol=torch.finfo(got.dtype).eps, atol=tolerance)
    same = sum(map(torch.equal, theirs, ours))
    print(f"aarch64 agrees on {len(ours)} tensors, {same} of them bit for bit")


def main() -> None:
    checks = {"levels": check_levels, "sanitizers": check_sanitizers, "aarch64": check_aarch64}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=checks)
    parser.add_argument("--out", type=Path, default=ROOT / ".build/check_cpu")
    parser.add_argument("--jobs", type=int, help="compilers to run at once")
    args = parser.parse_args()
    with exit_on_build_error():
        for name in [args.only] if args.only else checks:
            checks[name](args.out.resolve(), args.jobs)


if __name__ == "__main__":
    main()
