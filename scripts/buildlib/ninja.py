"""Runs commands through ninja, which skips those that are up to date."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import BuildError, write_files


@dataclass(frozen=True)
class Step:
    description: str
    command: Sequence[str]
    inputs: Sequence[Path]
    output: Path
    depfile: Path | None = None


def link_step(
    linker: Sequence[str], objects: Sequence[Path], output: str, libraries: Sequence[str] = ()
) -> Step:
    command = (*linker, *map(str, objects), *libraries, "-o", output)
    return Step(f"link {output}", command, objects, Path(output))


def escape(path: Path) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def statement(step: Step) -> str:
    return (
        f"build {escape(step.output)}: run {' '.join(map(escape, step.inputs))}\n"
        f"  line = {shlex.join(step.command).replace('$', '$$')}\n"
        f"  description = {step.description}\n"
    ) + (f"  depfile = {escape(step.depfile)}\n  deps = gcc\n" if step.depfile else "")


def run_command(command: Sequence[str], work: Path) -> None:
    if subprocess.run(command, cwd=work).returncode != 0:
        raise BuildError("the build failed: the compiler's error is above")


def run(steps: Sequence[Step], work: Path, jobs: int | None = None) -> None:
    """Runs `steps`, each listed after its inputs' steps, with paths relative to `work`."""
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    if not ninja:
        print("Compiling everything, one file at a time: `pip install ninja` is quicker")
        for step in steps:
            print(step.description, flush=True)
            (work / step.output).parent.mkdir(parents=True, exist_ok=True)
            run_command(step.command, work)
        return
    rules = "rule run\n  command = $line\n" + "".join(map(statement, steps))
    write_files(work, {"build.ninja": rules.encode()})
    limit = jobs or os.environ.get("MAX_JOBS")
    run_command([ninja, *([f"-j{limit}"] if limit else [])], work)
