"""Counts the instructions that the channel-last fast kernels issue for each element of a real call.

Fails where a count is over its budget in docs/performance.md, or is not the one that is there.
"""

import argparse
import random
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from buildlib import ROOT, BuildError, ninja, output_of
from buildlib.cuda import cuda_toolchain, find_in_toolkit
from buildlib.toolchain import Toolchain
from tools.common import sources, steps_for
from tools.ptxas import key_bytes, name_of
from tools.sass.warps import THREADS, Warps

WORK, PAGE = ROOT / ".build/count", ROOT / "docs/performance.md"
KERNELS = [name for name in sources("cuda") if re.search(r"_last/fast_\w+\.cu", name)]
SAMPLED_BLOCKS = 64
# The card to plan for, and where constant memory has the block's size and the kernel's argument.
CARDS = {
    "9.0": ("capability=90 sm_count=132 bytes_per_sm_cycle=18", 0, 0x210),
    "10.0": ("capability=100 sm_count=148 bytes_per_sm_cycle=30", 0x360, 0x380),
}
# The benchmarks' calls, as the arguments of sass/calls.cu.
ROWS: dict[str, tuple[Any, ...]] = {
    "qwen3-next": (4, 8192, 4096, 4, 1, "bias", "silu"),
    "packed-16k": (1, 8192, 16384, 4, 24, "bias", "silu", "seq_idx"),
    "packed-16k, cu_seqlens": (1, 8192, 16384, 4, 24, "bias", "silu", "cu_seqlens"),
    "split": (4, 8192, 4096, 4, 1, "silu", "split"),
    "split, cu_seqlens": (1, 8192, 16384, 4, 24, "silu", "split", "cu_seqlens"),
    "lfm3": (8, 2048, 4096, 7, 1, "bias"),
}


class Launch(NamedTuple):
    kernel: str
    keys: int  # a byte for each template argument
    blocks: int
    argument: bytes


def hooked_steps(toolchain: Toolchain, names: list[str], wanted: str) -> list[ninja.Step]:
    hook = ("-include", str(ROOT / "tools/sass/hook.h"), f"-DWANTED={wanted}", "-w")
    return steps_for(replace(toolchain, gpu=(*toolchain.gpu, *hook)), names)


def build_planner() -> None:
    toolchain = cuda_toolchain(["9.0"])
    plans = [name for name in sources("cuda") if re.search(r"gpu/.*\.cpp", name)]
    steps = hooked_steps(toolchain, ["tools/sass/calls.cu", *KERNELS, *plans], "false")
    steps = [replace(s, command=[w for w in s.command if w != "-O3"]) for s in steps]
    runtime = [word for word in toolchain.libraries if "-ltorch" not in word]
    link = ninja.link_step(toolchain.cxx, [step.output for step in steps], "calls", runtime)
    ninja.run([*steps, link], WORK)


def launches_of(row: str, arch: str) -> Iterator[Launch]:
    for line in output_of(WORK / "calls", CARDS[arch][0], *map(str, ROWS[row])).splitlines():
        kernel, keys, blocks, argument = line.split()
        yield Launch(kernel, int(keys), int(blocks), bytes.fromhex(argument))


def listings_of(launches: list[Launch], arch: str) -> dict[tuple[str, int], str]:
    """Compiles only these launches' instances."""
    wanted = "||".join(sorted({f"kBytes=={launch.keys}" for launch in launches}))
    steps = hooked_steps(cuda_toolchain([arch]), KERNELS, wanted)
    steps = [replace(s, command=["-cubin" if w == "-c" else w for w in s.command]) for s in steps]
    ninja.run(steps, WORK / arch)
    nvdisasm, listings = find_in_toolkit("nvdisasm", "nvidia-cuda-nvdisasm"), {}
    for step in steps:
        text = output_of(nvdisasm, "--print-code", WORK / arch / step.output)
        for part in text.split("\n.text.")[1:]:
            name = name_of(output_of("c++filt", part.partition(":")[0]))
            listings[name.partition("<")[0], key_bytes(name)] = part
    return listings


def count(row: str, arch: str, launch: Launch, listing: str) -> dict[tuple[int, str], float]:
    """Each instruction's share of the count, from blocks that are spread over the grid."""
    batch, channels, length, _, sequences, *options = ROWS[row]
    cuts = sorted(random.Random(0).sample(range(1, length), sequences - 1))
    ids = np.searchsorted(cuts, np.arange(length), side="right")
    _, sizes_at, argument_at = CARDS[arch]
    constants = bytes(sizes_at) + struct.pack("6i", THREADS, 1, 1, launch.blocks, 1, 1)
    # Neighbouring blocks have neighbouring channels, so the sample takes each place in turn.
    places = np.arange(SAMPLED_BLOCKS)
    blocks = (2 * places + 1) * launch.blocks // (2 * SAMPLED_BLOCKS)
    blocks = (blocks - blocks % SAMPLED_BLOCKS + places) % launch.blocks
    indices = ids if "seq_idx" in options else [0, *cuts, length]
    warps = Warps(blocks, constants.ljust(argument_at, b"\0") + launch.argument, indices)
    issued = warps.run(listing)
    elements = batch * channels * length * SAMPLED_BLOCKS / launch.blocks
    if not 0.97 < (stored := warps.stored_bytes / (2 * elements)) < 1.1:
        raise BuildError(f"{row}: the sample of {launch.kernel} stored {stored:.0%} of its share")
    return {instruction: 32 * times / elements for instruction, times in sorted(issued.items())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--write", action="store_true", help="put the counts into the page")
    args = parser.parse_args()
    page, faults = PAGE.read_text(), []
    build_planner()
    for arch in args.arch:
        launches = {row: list(launches_of(row, arch)) for row in args.only}
        listings = listings_of([each for pair in launches.values() for each in pair], arch)
        for row, pair in launches.items():
            # A row has two cells for each card, "forward / backward": the counts and the budgets.
            before = rf"^\| `{row}` \|" + r"[^|]*\|" * 2 * list(CARDS).index(arch)
            cells = re.compile(rf"({before}) (\S+) / (\S+) (\| (\S+) / (\S+) )", re.MULTILINE)
            figures, counts = cells.findall(page)[0], []
            for launch, stated, budget in zip(pair, figures[1:3], figures[4:]):
                shares = count(row, arch, launch, listings[launch[:2]])
                name, total = f"{arch} {row} {launch.kernel.split('_')[-1]}", sum(shares.values())
                profile = "".join(f"{share:7.4f}  {text}\n" for (_, text), share in shares.items())
                (WORK / f"{name}.txt".replace(" ", "_")).write_text(profile)
                print(f"{name:37} {total:5.1f} of {budget}")
                counts.append(f"{total:.1f}")
                if total > float(budget):
                    faults.append(f"{name} is over its budget")
                elif abs(total - float(stated)) > 0.02 * total and not args.write:
                    faults.append(f"{name} is not the page's {stated}: pass --write")
            page = cells.sub(rf"\1 {' / '.join(counts)} \4", page)
    if args.write:
        PAGE.write_text(page)
    if faults:
        raise BuildError("\n  ".join(["some counts are wrong:", *faults]))


if __name__ == "__main__":
    main()
