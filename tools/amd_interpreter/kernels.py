"""The cards that the interpreter stands in for, and the files from which it reads their kernels."""

import shutil
import struct
from pathlib import Path
from typing import NamedTuple

from buildlib import BuildError
from tools.code_objects import Kernel, kernels_in

SIMDS_PER_UNIT = 4
TTMP9 = 117  # The scalar register in which RDNA 4 gives a block its number.
# Inputs that a descriptor may ask for, in the first scalar registers. Scratch's are left unset.
SCRATCH_BUFFER, ARGUMENT_POINTER, FLAT_SCRATCH = 1 << 0, 1 << 3, 1 << 5


class Card(NamedTuple):
    wave_size: int  # 64 is CDNA
    units: int  # On RDNA, HIP's compute unit is a pair of those that AMD's data sheets count.
    unit_lds_kib: int
    lds_granule: int
    simd_registers: int  # vector registers for each lane
    register_granule: int


CARDS = {
    "gfx90a": Card(64, 104, 64, 512, 512, 8),  # Instinct MI210
    "gfx942": Card(64, 304, 64, 512, 512, 8),  # Instinct MI300X
    "gfx950": Card(64, 256, 160, 1280, 512, 8),  # Instinct MI355X
    "gfx1100": Card(32, 48, 128, 512, 1536, 24),  # Radeon RX 7900 XTX
    "gfx1151": Card(32, 20, 128, 512, 1536, 24),  # Radeon 8060S
    "gfx1201": Card(32, 32, 128, 512, 1536, 24),  # Radeon RX 9070 XT
}


def round_up(value: int, granule: int) -> int:
    return -(-value // granule) * granule


def vector_registers(kernel: Kernel) -> int:
    """The descriptor's fields are under "Kernel Descriptor" in LLVM's AMDGPU guide."""
    return 8 * (kernel.descriptor[48] % 64 + 1)


def waves_per_simd(kernel: Kernel) -> float:
    """The mean of a compute unit that is full of blocks, each as large as the launch bound."""
    card, notes = CARDS[kernel.arch], kernel.notes
    # CDNA shares out 800 scalar registers, and RDNA gives every wave a full set.
    waves = min(8, 800 // notes["sgpr_count"]) if card.wave_size == 64 else 16
    registers = round_up(vector_registers(kernel), card.register_granule)
    block_waves = notes["max_flat_workgroup_size"] // card.wave_size
    blocks = min(waves, card.simd_registers // registers) * SIMDS_PER_UNIT // block_waves
    if lds := round_up(notes["group_segment_fixed_size"], card.lds_granule):
        blocks = min(blocks, card.unit_lds_kib * 1024 // lds)
    return blocks * block_waves / SIMDS_PER_UNIT


def text_of(kernel: Kernel) -> str:
    """Its name, the numbers of `Kernel` in kernel.h, and its listing."""
    settings, inputs = struct.unpack_from("<IB", kernel.descriptor, 52)
    if inputs & ~(SCRATCH_BUFFER | ARGUMENT_POINTER | FLAT_SCRATCH):
        raise BuildError(f"{kernel.name} asks for its queue or its dispatch packet")
    if kernel.notes["wavefront_size"] != CARDS[kernel.arch].wave_size:
        raise BuildError(f"{kernel.name} has another wave size than the card's usual one")
    keys = "size", "kernarg_segment_size", "group_segment_fixed_size", "max_flat_workgroup_size"
    numbers = (
        *(kernel.notes[key] for key in keys),
        vector_registers(kernel),
        4 if inputs & SCRATCH_BUFFER else 0,
        TTMP9 if kernel.arch.startswith("gfx12") else settings >> 1 & 31,
        waves_per_simd(kernel),
    )
    return f"{kernel.name}\n{' '.join(map(str, numbers))}\n{kernel.listing}"


def write_kernels(library: Path, arch: str, folder: Path) -> None:
    """A file for each, named by its symbol. Two kernels with one symbol are an error."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for kernel in kernels_in(library):
        if kernel.arch == arch:
            with (folder / kernel.symbol).open("x") as file:
                file.write(text_of(kernel))
