"""Builds what build.toml declares, for scripts/build.py, for pip and for the checks.

A `Toolchain` says how to compile, `build_library` runs it through ninja, and `build_variant` puts
the result in the hub's layout. For other compilers or flags, `dataclasses.replace` a toolchain.
"""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class BuildError(SystemExit):
    """A failure that the user can act on. Uncaught, it ends the program without a traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = f"error: {message}"


class MissingToolchain(BuildError):
    """A compiler is absent, as opposed to present and failing."""


def output_of(*command: str | Path) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error}") from error
    if result.returncode != 0:
        raise BuildError(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def major_minor(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    """An unchanged file keeps its time, so that ninja has nothing to redo."""
    for name, content in files.items():
        path = folder / name
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
