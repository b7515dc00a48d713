"""Builds a variant that plans each call as a GPU would, on CPU tensors, and launches nothing.

The tests of routes run this. It needs only a C++ compiler.
"""

from dataclasses import replace
from pathlib import Path

from buildlib import ROOT, ninja
from buildlib.toolchain import host_toolchain
from buildlib.variant import build_variant
from tools.common import sources, steps_for

OUT = ROOT / ".build/planner"
BACKEND = "tools/emulator/no_launches.cpp"
# An overflow in a plan's arithmetic stops the process. A trap needs no sanitizer's runtime.
CHECKS = ("-fsanitize=shift,signed-integer-overflow", "-fsanitize-undefined-trap-on-error")


def build_planner() -> Path:
    # The emulator's headers are written for clang. Only kernels use what GCC warns of or lacks.
    shims = (f"-I{ROOT}/tools/emulator/include", "-w", "-D_Float16=short")
    host = replace(host_toolchain(flags=("-O0", *shims, *CHECKS)), kernels="cuda")
    steps = steps_for(host, [BACKEND, *(name for name in sources("cuda") if name.endswith(".cpp"))])
    ninja.run(steps, OUT)
    objects = tuple(OUT / step.output for step in steps)
    return build_variant(replace(host, kernel_objects=objects), OUT)


if __name__ == "__main__":
    print(f"Built {build_planner()}")
