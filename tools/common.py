"""What the checks share: compiling their own files beside the kernels', and running pytest."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from buildlib import ROOT, manifest, ninja
from buildlib.library import compile_steps
from buildlib.toolchain import Toolchain


def sources(kernels: str) -> list[str]:
    """The files that a backend compiles, without the binding."""
    (section,) = manifest.kernel_sections(kernels)
    return [name for name in section["src"] if name.endswith((".cu", ".cpp"))]


def steps_for(toolchain: Toolchain, names: Sequence[str]) -> list[ninja.Step]:
    """Compiles any files of the checkout with the flags that build.toml gives the kernels."""
    (section,) = manifest.kernel_sections(toolchain.kernels)
    return compile_steps(toolchain, {**section, "src": names}, {n: ROOT / n for n in names})


def sanitizer_variables(runtime: str) -> dict[str, str]:
    """For a Python that loads a library which was built with AddressSanitizer."""
    options = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16"
    return {
        # The runtime looks for the C++ library's `throw` as it starts.
        "LD_PRELOAD": f"{runtime} libstdc++.so.6",
        "ASAN_OPTIONS": f"{options}:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


def run_python(out: Path, variables: dict[str, str], *arguments: str) -> None:
    """On the variant that was built in `out`. A failure ends this process too."""
    local = f"{manifest.read()['general']['hub']['repo-id']}={out.resolve()}"
    env = {**os.environ, **variables, "LOCAL_KERNELS": local}
    if status := subprocess.run([sys.executable, *arguments], cwd=ROOT, env=env).returncode:
        sys.exit(status)


def run_pytest(out: Path, variables: dict[str, str], *arguments: str) -> None:
    # Pytest's usual capture would lose a sanitizer's or the interpreter's last words.
    run_python(out, variables, "-m", "pytest", "-q", "--capture=sys", *arguments)
