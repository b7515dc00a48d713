"""Builds a variant that plans each call as a GPU would, on CPU tensors, and launches nothing.

The tests of routes run this. It needs only a C++ compiler.
"""

from dataclasses import replace
from pathlib import Path

from buildlib import ROOT, exit_on_build_error, manifest, ninja
from buildlib.library import compile_steps
from buildlib.toolchain import host_toolchain
from buildlib.variant import build_variant

OUT = ROOT / ".build/planner"
BACKEND = "tools/emulator/no_launches.cpp"
# An overflow in a plan's arithmetic stops the process. A trap needs no sanitizer's runtime.
CHECKS = ("-fsanitize=shift,signed-integer-overflow", "-fsanitize-undefined-trap-on-error")


def build_planner() -> Path:
    # The emulator's headers are written for clang. Only kernels use what GCC warns of or lacks.
    host = host_toolchain(flags=("-O0", "-w", "-D_Float16=short", *CHECKS))
    (section,) = manifest.kernel_sections("cuda")
    sources = [BACKEND, *(name for name in section["src"] if name.endswith(".cpp"))]
    include = [*section["include"], "tools/emulator/include"]
    section = {**section, "src": sources, "include": include}
    steps = compile_steps(host, section, {name: ROOT / name for name in sources})
    ninja.run(steps, OUT)
    objects = tuple(OUT / step.output for step in steps)
    return build_variant(replace(host, kernels="cuda", kernel_objects=objects), OUT)


if __name__ == "__main__":
    with exit_on_build_error():
        print(f"Built {build_planner()}")
