"""What ptxas reports of each kernel, and how many of its blocks fit on an SM of each capability."""

import re
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

# An SM's threads, blocks and KiB of shared memory, from arch_traits.h in NVIDIA's CCCL.
SM_LIMITS = {
    "7.5": (1024, 16, 64),
    "8.0": (2048, 32, 164),
    "8.6": (1536, 16, 100),
    "8.9": (1536, 24, 100),
    "9.0": (2048, 32, 228),
    "10.0": (2048, 32, 228),
    "10.3": (2048, 32, 228),
    "12.0": (1536, 24, 100),
}
BLOCK_THREADS, SM_REGISTERS = 128, 65536


class Usage(NamedTuple):
    kernel: str  # such as "fast_decode<__half, 4, 3, 1, 0, true, 0, false>"
    registers: int
    shared_bytes: int
    stack_bytes: int  # spills, and arrays that are indexed at run time

    def blocks_per_sm(self, capability: str) -> int:
        threads, blocks, shared_kib = SM_LIMITS[capability]
        granule, reserved = (256, 0) if capability == "7.5" else (128, 1024)
        shared = -(-max(self.shared_bytes + reserved, 1) // granule) * granule
        by_registers = SM_REGISTERS // (-(-self.registers // 8) * 8 * BLOCK_THREADS)
        return min(by_registers, shared_kib * 1024 // shared, threads // BLOCK_THREADS, blocks)


def name_of(symbol: str) -> str:
    """Of a demangled kernel. An enumerator comes as a cast of a number."""
    name, keys = re.findall(r"::(\w+)_kernel(<.*?>)?\(", symbol)[0]
    return name + re.sub(r"\(.*?\)", "", keys)


def key_bytes(kernel: str) -> int:
    """Its template arguments after the type, packed as in Keys::bytes."""
    keys = re.findall(r"\b\d+", kernel.replace("true", "1").replace("false", "0"))
    return int.from_bytes(bytes(min(int(key), 255) for key in keys), "little")


def parse(report: str) -> Iterator[Usage]:
    names = subprocess.run(["c++filt"], input=report, capture_output=True, text=True, check=True)
    entry = r"(::\w+_kernel.*)\n\s*(\d+) bytes stack frame.*\n.*Used (\d+) registers(.*)"
    for symbol, stack, registers, rest in re.findall(entry, names.stdout):
        shared = re.search(r"(\d+) bytes smem", rest)
        yield Usage(name_of(symbol), int(registers), int(shared[1]) if shared else 0, int(stack))
