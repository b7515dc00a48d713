"""Facts about the installed torch, read without the seconds that importing it takes."""

from __future__ import annotations

import importlib.util
import os
import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

from . import BuildError, major_minor


def find_package(name: str) -> Path | None:
    """The folder of a package in the user's environment, even where pip hides that."""
    spec = importlib.util.find_spec(name)
    if spec and spec.origin:
        return Path(spec.origin).parent
    # Pip isolates a build by two variables. The torch that they hide is the one that the package
    # will run with, and using its headers saves a download of several gigabytes.
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    outside = {key: value for key, value in os.environ.items() if key not in hiding}
    probe = f"from importlib.util import find_spec; print(find_spec({name!r}).origin)"
    found = subprocess.run([sys.executable, "-c", probe], env=outside, capture_output=True)
    origin = Path(os.fsdecode(found.stdout.strip()))
    return origin.parent if origin.is_file() else None


@cache
def find() -> Path | None:
    return find_package("torch")


def folder() -> Path:
    if found := find():
        return found
    raise BuildError("the build needs torch's headers: pip install 'torch>=2.10'")


def version(of: str) -> tuple[int, ...] | None:
    """Major and minor version of "torch" itself, or of the "cuda" or "rocm" it was built with."""
    facts = runpy.run_path(str(folder() / "version.py"))
    keys = {"torch": ["__version__"], "cuda": ["cuda"], "rocm": ["rocm", "hip"]}[of]
    return next((major_minor(facts[key]) for key in keys if facts.get(key)), None)


def backend() -> str:
    return next((name for name in ("rocm", "cuda") if version(name)), "cpu")
