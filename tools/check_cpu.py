"""Checks the CPU backend beyond the usual tests, on x86-64 Linux with GCC.

levels      runs the tests with each instruction set that this machine has
sanitizers  runs them under AddressSanitizer and UBSan
aarch64     cross-compiles, looks for NEON code, and under qemu compares its results with ours
            (apt install g++-aarch64-linux-gnu qemu-user)
"""

import argparse
import io
import re
import struct
import subprocess
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from buildlib import ROOT, BuildError, ninja, output_of
from buildlib.toolchain import Toolchain, host_toolchain
from buildlib.variant import build_variant, work_folder
from tools.common import run_pytest, sanitizer_variables, sources, steps_for

LEVELS = ["default", "avx2", "avx512"]  # as ATEN_CPU_CAPABILITY names them
TESTS = [
    "tests/backends/test_cpu.py",
    "tests/numerics/test_cases.py",
    "tests/numerics/test_isolation.py",
    "tests/serving/test_wrong_indices.py",
]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
DRIVER = "tools/cpu/dump_results.cpp"
CROSS = "aarch64-linux-gnu-"


def run_each_level(out: Path, tests: list[str], variables: dict[str, str]) -> None:
    for level in LEVELS[: LEVELS.index(torch.backends.cpu.get_cpu_capability().lower()) + 1]:
        print(f"Level {level}", flush=True)
        env = variables | {"ATEN_CPU_CAPABILITY": level}
        run_pytest(out, env, *tests, "-m", "not (gpu or pytorch or large)")


def check_levels(out: Path) -> None:
    build_variant(host_toolchain(), out / "plain")
    run_each_level(out / "plain", [*TESTS, "tests/numerics/test_streaming.py"], {})


def check_sanitizers(out: Path) -> None:
    checks = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1")
    # The shell appends -O1, as build.toml's -O3 takes minutes to compile with the checks.
    build_variant(host_toolchain(("sh", "-c", 'g++ "$@" -O1', "g++"), checks), out / "sanitized")
    runtime = output_of("g++", "-print-file-name=libasan.so").strip()
    run_each_level(out / "sanitized", TESTS, sanitizer_variables(runtime))


def build_driver(toolchain: Toolchain, out: Path) -> Path:
    """Reuses the objects of the variant that was built in `out`."""
    steps, work = steps_for(toolchain, [*sources("cpu"), DRIVER]), work_folder(toolchain, out)
    link = ninja.link_step((toolchain.cxx[0], "-static"), [step.output for step in steps], "driver")
    ninja.run([*steps, link], work)
    return work / link.output


def results_of(*command: str | Path) -> Iterator[torch.Tensor]:
    stream = io.BytesIO(subprocess.check_output(command))
    while header := stream.read(16):
        dtype, size = struct.unpack("<qq", header)
        yield torch.frombuffer(bytearray(stream.read(size)), dtype=DTYPES[dtype])


def check_aarch64(out: Path) -> None:
    output_of(f"{CROSS}g++", "--version")
    cross = replace(host_toolchain((f"{CROSS}g++",)), machine="aarch64", libraries=())
    (library,) = build_variant(cross, out / "plain").glob("*.so")
    code = output_of(f"{CROSS}objdump", "--disassemble", library)
    for instruction in ("fmla", "fdiv"):  # the taps, and the sigmoid
        if not re.search(rf"{instruction}\s+v\d+\.4s", code):
            raise BuildError(f"the aarch64 library has no vector {instruction}")

    theirs = list(results_of("qemu-aarch64", build_driver(cross, out / "plain")))
    ours = list(results_of(build_driver(host_toolchain(), out / "plain")))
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
    args = parser.parse_args()
    for name in [args.only] if args.only else checks:
        checks[name](args.out.resolve())


if __name__ == "__main__":
    main()
