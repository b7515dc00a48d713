"""Reads what the compiler made of each kernel from the AMD code objects in a library."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from buildlib import output_of
from buildlib.rocm import Rocm

# Older architectures reach scratch as a buffer, and a generic pointer does through its aperture.
SCRATCH_ACCESS = re.compile(r"\b(?:scratch|buffer)_(?:load|store)|src_private_base")


@dataclass(frozen=True)
class Kernel:
    arch: str
    name: str
    registers: int  # Vector registers in each lane.
    spills: int  # Vector registers moved to memory.
    scalar_spills: int  # Scalar registers moved to the lanes of a vector register.
    frame: int  # Bytes of scratch reserved for each lane. LLVM may leave a frame that is unused.
    touches_scratch: bool

    def faults(self) -> Iterator[str]:
        if self.spills:
            yield f"spills {self.spills} vector registers"
        if self.touches_scratch:
            yield f"uses {self.frame} bytes of scratch"


def kernels_in_object(code: Path, rocm: Rocm) -> Iterator[Kernel]:
    disassembly = output_of(rocm.tool("llvm-objdump"), "--disassemble", code)
    _, *parts = re.split(r"^[0-9a-f]+ <(\S+)>:$", disassembly, flags=re.MULTILINE)
    assembly = dict(zip(parts[::2], parts[1::2]))

    notes = output_of(rocm.tool("llvm-readelf"), "--notes", code)
    entries = re.split(r"^  - (?=\.)", notes, flags=re.MULTILINE)[1:]
    records = [dict(re.findall(r"^ {0,4}\.(\w+): +(\S+)$", e, re.MULTILINE)) for e in entries]
    if not records:
        return
    names = output_of(rocm.tool("llvm-cxxfilt"), "--no-params", *(r["name"] for r in records))
    for record, name in zip(records, names.splitlines()):
        yield Kernel(
            arch=code.name.rpartition("--")[2],
            name=re.sub(r"(\w+|\(anonymous namespace\))::", "", name),
            registers=int(record["vgpr_count"]),
            spills=int(record["vgpr_spill_count"]),
            scalar_spills=int(record["sgpr_spill_count"]),
            frame=int(record["private_segment_fixed_size"]),
            touches_scratch=bool(SCRATCH_ACCESS.search(assembly[record["name"]])),
        )


def kernels_in(library: Path, rocm: Rocm) -> list[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        # The code objects land beside the library.
        output_of(rocm.tool("llvm-objdump"), "--offloading", shutil.copy(library, folder))
        objects = sorted(Path(folder).glob("*amdgcn*"))
        return [kernel for code in objects for kernel in kernels_in_object(code, rocm)]
