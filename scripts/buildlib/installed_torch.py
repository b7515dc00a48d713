"""Facts about the installed torch, read without the seconds that importing it takes."""

from __future__ import annotations

import importlib.util
import runpy
from pathlib import Path

from . import BuildError


def folder() -> Path:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BuildError("the build needs torch's headers: pip install 'torch>=2.10'")
    return Path(spec.origin).parent


def version(of: str) -> tuple[int, ...] | None:
    """Major and minor version of "torch" itself, or of the "cuda" or "rocm" it was built with."""
    facts = runpy.run_path(str(folder() / "version.py"))
    text = facts.get({"torch": "__version__", "cuda": "cuda", "rocm": "hip"}[of])
    return tuple(int(part) for part in text.split(".")[:2]) if text else None


def backend() -> str:
    return next((name for name in ("rocm", "cuda") if version(name)), "cpu")
