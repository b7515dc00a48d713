"""Reads what the compiler made of each kernel from the AMD code objects in a library."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from buildlib import output_of
from buildlib.rocm import Rocm, find_rocm

# Older architectures reach scratch as a buffer, and a generic pointer does through its aperture.
SCRATCH_ACCESS = re.compile(r"\b(?:scratch|buffer)_(?:load|store)|src_private_base")


class Kernel(NamedTuple):
    arch: str
    symbol: str
    name: str
    notes: dict[str, int]  # The numbers in its metadata. "size" is its first argument's.
    descriptor: bytes  # What the hardware reads to start a wave.
    listing: str

    def faults(self) -> Iterator[str]:
        if spills := self.notes["vgpr_spill_count"]:
            yield f"spills {spills} vector registers"
        # The size alone is no fault, as LLVM may leave a frame that is unused.
        if SCRATCH_ACCESS.search(self.listing):
            yield f"uses {self.notes['private_segment_fixed_size']} bytes of scratch"


def kernels_in_object(code: Path, rocm: Rocm) -> Iterator[Kernel]:
    dump = output_of(rocm.tool("llvm-objdump"), "--syms", "--disassemble", code)
    table, *parts = re.split(r"\n[0-9a-f]+ <(\S+)>:\n", dump)
    listings, image = dict(zip(parts[::2], parts[1::2])), code.read_bytes()
    # The descriptors are in the first segment, where an address is an offset in the file.
    offsets = {name: int(at, 16) for at, name in re.findall(r"(?m)^(\w+) .* (\S+)\.kd$", table)}
    notes = output_of(rocm.tool("llvm-readelf"), "--notes", code)
    entries, symbols = notes.split("\n  - .")[1:], re.findall(r"\.symbol: +(\S+)\.kd", notes)
    names = output_of(rocm.tool("llvm-cxxfilt"), "--no-params", *symbols) if symbols else ""
    for entry, symbol, name in zip(entries, symbols, names.splitlines(), strict=True):
        yield Kernel(
            arch=code.name.rpartition("--")[2],
            symbol=symbol,
            name=re.sub(r"(\w+|\(anonymous namespace\))::", "", name),
            notes={key: int(n) for key, n in reversed(re.findall(r"(?m)(\w+): +(\d+)$", entry))},
            descriptor=image[offsets[symbol] :][:64],
            listing=listings[symbol],
        )


def kernels_in(library: Path) -> Iterator[Kernel]:
    rocm = find_rocm()
    with tempfile.TemporaryDirectory() as folder:
        # The code objects land beside the library.
        output_of(rocm.tool("llvm-objdump"), "--offloading", shutil.copy(library, folder))
        for code in sorted(Path(folder).glob("*amdgcn*")):
            yield from kernels_in_object(code, rocm)
