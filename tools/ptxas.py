"""Compiles kernels for sm_90, and reads what ptxas reports of each."""

from __future__ import annotations

import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from buildlib import ROOT, manifest, ninja
from buildlib.cuda import cuda_toolchain
from buildlib.library import compile_steps

# An SM of compute capability 9.0, for blocks of 128 threads.
REGISTERS_PER_BLOCK_THREAD = 65536 // 128
REGISTER_GRANULE = 8
SHARED_BYTES, RESERVED_SHARED_BYTES = 228 * 1024, 1024
MAX_BLOCKS = 16


@dataclass(frozen=True)
class Usage:
    kernel: str  # such as "fast_decode<__half, 4, 3, 1, 0, true>"
    registers: int
    shared_bytes: int
    stack_bytes: int  # spills, and arrays that are indexed at run time

    def blocks_per_sm(self) -> int:
        registers = -(-self.registers // REGISTER_GRANULE) * REGISTER_GRANULE
        by_shared = SHARED_BYTES // (self.shared_bytes + RESERVED_SHARED_BYTES)
        return min(REGISTERS_PER_BLOCK_THREAD // registers, by_shared, MAX_BLOCKS)


def parse(report: str) -> Iterator[Usage]:
    names = subprocess.run(["c++filt"], input=report, capture_output=True, text=True, check=True)
    entry = r"::(\w+)_kernel(<.*?>)?\(.*\n\s*(\d+) bytes stack frame.*\n.*Used (\d+) registers(.*)"
    for name, keys, stack, registers, rest in re.findall(entry, names.stdout):
        shared = re.search(r"(\d+) bytes smem", rest)
        kernel = name + re.sub(r"\(.*?\)", "", keys)  # An enumerator comes as a cast of a number.
        yield Usage(kernel, int(registers), int(shared[1]) if shared else 0, int(stack))


def usage_in(sources: Sequence[str], work: Path) -> list[Usage]:
    toolchain = cuda_toolchain(["9.0"])
    (section,) = manifest.kernel_sections("cuda")
    paths = {name: ROOT / name for name in sources}
    steps = compile_steps(toolchain, {**section, "src": sources}, paths, ("-Xptxas=-v",))
    # The report goes to a file beside the object, where a later run that rebuilds nothing finds it.
    keep_report = ("sh", "-c", '"$@" 2>"$0.log" || { cat "$0.log"; exit 1; }')
    ninja.run([replace(s, command=(*keep_report, str(s.output), *s.command)) for s in steps], work)
    return [each for step in steps for each in parse((work / f"{step.output}.log").read_text())]
