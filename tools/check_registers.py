"""Fails where a hot kernel spills or loses occupancy on sm_90. Needs nvcc, and no GPU."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from buildlib import ROOT, BuildError, exit_on_build_error
from tools.ptxas import Usage, usage_in

HOT_FILES = [
    f"causal-conv1d/gpu/{name}.cu"
    for name in (
        *("channel_last/fast_forward", "channel_last/fast_backward"),
        *("channel_last/forward", "channel_last/backward"),
        *("channel_first/forward", "channel_first/backward"),
        *("decode/fast", "draft/fast"),
    )
]

# The hot kernels, and the blocks for each SM with which the models' calls were timed. Each kernel's
# plan.h names its template arguments. "__*" is either 16-bit type.
BUDGETS = {
    "channel_last_fast_forward<__*, 4, 2, 16, 0, *, 0>": 8,
    "channel_last_fast_forward<__*, 4, 2, 16, *, [02]>": 6,
    "channel_last_fast_forward<__*, 4, 2, 16, [02], false, 1>": 5,
    "channel_last_fast_forward<__*, 4, ?, 16, *>": 4,
    "channel_last_fast_forward<*>": 3,
    "channel_last_fast_backward<__*, [34], 2, ?, *, [02]>": 4,
    "channel_last_fast_backward<*>": 3,
    "channel_last_forward<*, 0>": 5,
    "channel_last_forward<*>": 4,
    "channel_last_backward<*, 0>": 3,
    "channel_first_forward<__*, 4, 0>": 9,
    "channel_first_backward<*, 4, 0, *>": 8,
    "fast_decode<__*, [34], ?, ?, 0, true, [012]>": 16,
    "fast_decode<__*, 4, 4, 0, 0, false, 0>": 10,
    "fast_decode<*>": 3,
    "fast_draft<*>": 4,
}


def faults(kernels: Sequence[Usage], budgets: dict[str, int]) -> Iterator[str]:
    for each in kernels:
        if each.stack_bytes and any(fnmatchcase(each.kernel, pattern) for pattern in budgets):
            yield f"{each.kernel} keeps {each.stack_bytes} bytes in local memory"
    for pattern, blocks in budgets.items():
        matches = [each for each in kernels if fnmatchcase(each.kernel, pattern)]
        if not matches:
            yield f"no kernel matches {pattern}"
        for each in matches:
            if each.blocks_per_sm() < blocks:
                yield (
                    f"{each.kernel} fits {each.blocks_per_sm()} blocks on an SM, not {blocks}: it "
                    f"has {each.registers} registers and {each.shared_bytes} bytes of shared memory"
                )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with exit_on_build_error():
        kernels = usage_in(HOT_FILES, ROOT / ".build/registers")
        if found := list(faults(kernels, BUDGETS)):
            raise BuildError("\n  ".join(["some kernels are over their budgets:", *found]))
    print("No hot kernel spills on sm_90, and each has its occupancy")


if __name__ == "__main__":
    main()
