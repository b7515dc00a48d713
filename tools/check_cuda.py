"""Builds the library for a capability, imports it, and checks what ptxas reports. Needs no GPU.

No fast kernel may spill, and no plan may count on more blocks for each SM than fit there.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from buildlib import ROOT, BuildError, ninja, output_of
from buildlib.cuda import cuda_toolchain
from buildlib.toolchain import host_compiler
from buildlib.variant import build_variant, work_folder
from tools.common import sources, steps_for
from tools.gpu_library import check_registration
from tools.ptxas import SM_LIMITS, Usage, key_bytes, parse

OUT = ROOT / ".build/cuda"
FAST = "*fast_*", "*wide_*", "tensor_core_*", "channel_first_*<*, 4, 0*"
# The hot kernels, and the blocks for each SM with which the models' calls were timed on Hopper.
# Each kernel's plan.h names its template arguments. "__*" is either 16-bit type.
BUDGETS = {
    "channel_last_fast_forward<__*, 4, 2, 16, 0, *, 0>": 8,
    "channel_last_fast_forward<__*, 4, 2, 16, *, [02]>": 6,
    "channel_last_fast_forward<__*, 4, 2, 16, [02], false, 1>": 5,
    "channel_last_fast_forward<*bfloat16, 4, 4, 16, [02], *>": 5,
    "channel_last_fast_forward<__*, [47], ?, 16, *>": 4,
    "channel_last_fast_forward<*>": 3,
    "channel_last_fast_backward<__*, [34], 2, ?, *, [02], false>": 4,
    "channel_last_fast_backward<*, [34], ?, ?, *>": 3,
    "channel_last_fast_backward<*>": 2,
    "channel_last_forward<*, 0>": 5,
    "channel_last_forward<*>": 4,
    "channel_last_backward<*, 0>": 3,
    "channel_first_forward<__*, 4, 0>": 9,
    "channel_first_backward<*, 4, 0, *>": 8,
    "fast_decode<__*, [34], ?, ?, 0, true, [012], *>": 16,
    "fast_decode<__*, 4, 4, 0, 0, false, 0, false>": 10,
    "fast_decode<*>": 3,
    "fast_draft<*>": 4,
}
# Hopper's plans were timed with one figure for each kernel, and these instances fall short of it.
SHORT_ON_HOPPER = (
    "channel_first_backward<__*, ?, 2, false>",
    "channel_last_*backward<__*, ?, 2, *1[>,]*",
    "channel_last_forward<*, [13]>",
    "staged_*",
)


def matches(usage: Usage, *patterns: str) -> bool:
    return any(fnmatchcase(usage.kernel, pattern) for pattern in patterns)


def build(capability: str, out: Path, only: str | None, jobs: int | None) -> str:
    """Returns ptxas's report. The library has PTX too, for run_ptx.py."""
    toolchain = cuda_toolchain([f"{capability}+PTX"])
    # Each report goes beside its object, where a later run that rebuilds nothing finds it.
    keep_report = 'for last; do :; done; "$@" 2>"$last.log" || { cat "$last.log"; exit 1; }'
    toolchain = replace(toolchain, gpu=("sh", "-c", keep_report, "", *toolchain.gpu, "-Xptxas=-v"))
    names = [name for name in sources("cuda") if re.search(rf"({only or ''}).*cu$", name)]
    steps, work = steps_for(toolchain, names), work_folder(toolchain, out)
    if only:
        ninja.run(steps, work, jobs)
    else:
        check_registration(build_variant(toolchain, out, jobs))
    return "".join((work / f"{step.output}.log").read_text() for step in steps)


def planned_blocks(kernels: Sequence[Usage], capability: str, out: Path) -> list[int]:
    program, source = out / ".build/resident_blocks", ROOT / "tools/resident_blocks.cpp"
    output_of(*host_compiler(), "-std=c++20", f"-I{ROOT}/causal-conv1d", source, "-o", program)
    questions = "".join(
        f"{capability.replace('.', '')} {name.partition('<')[0]} "
        f"{('__half' in name) + 2 * ('bfloat16' in name)} {key_bytes(name)}\n"
        for name, *_ in kernels
    )
    return list(map(int, subprocess.check_output([program], input=questions, text=True).split()))


def faults(usage: Usage, capability: str, planned: int) -> Iterator[str]:
    budgets = [p for p in BUDGETS if capability == "9.0" and matches(usage, p)]
    if usage.stack_bytes and matches(usage, *FAST, *budgets):
        yield f"{usage.kernel} keeps {usage.stack_bytes} bytes in local memory"
    is_excused = capability == "9.0" and matches(usage, *SHORT_ON_HOPPER)
    wanted = max([0 if is_excused else planned, *map(BUDGETS.__getitem__, budgets)])
    if (blocks := usage.blocks_per_sm(capability)) < wanted:
        yield (
            f"{usage.kernel} fits {blocks} blocks on an SM, not {wanted}: it has "
            f"{usage.registers} registers and {usage.shared_bytes} bytes of shared memory"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", choices=SM_LIMITS)
    parser.add_argument("--only", metavar="REGEX", help="compile just the .cu files that match")
    parser.add_argument("--out", type=Path, help="default: .build/cuda/CAPABILITY")
    parser.add_argument("--jobs", type=int, help="compilers to run at once")
    args = parser.parse_args()
    capability, out = args.capability, args.out or OUT / args.capability
    report = build(capability, out, args.only, args.jobs)
    if not (kernels := list(parse(report))):
        raise BuildError("ptxas reported no kernel")
    found = re.findall(r"ptxas warning.*", report)  # such as a launch bound that the card lacks
    for usage, planned in zip(kernels, planned_blocks(kernels, capability, out), strict=True):
        found += faults(usage, capability, planned)
    unused = (p for p in BUDGETS if not any(matches(usage, p) for usage in kernels))
    found += [f"no kernel matches {pattern}" for pattern in unused if not args.only]
    if found:
        raise BuildError("\n  ".join([f"some kernels don't fit {capability}:", *found]))
    print(f"{capability}: of {len(kernels)} kernels no fast one spills, and all fit their plans")


if __name__ == "__main__":
    main()
