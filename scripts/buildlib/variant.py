"""Lays a library and the Python package out as the hub does, in build/<variant>."""

from __future__ import annotations

import base64
import hashlib
import json
import platform
import shutil
from pathlib import Path

from . import ROOT, manifest, write_files
from .library import build_library, ops_module
from .toolchain import Toolchain


def work_folder(toolchain: Toolchain, out: Path) -> Path:
    """It has the variant's name."""
    major, minor = manifest.stable_abi(toolchain.backend)
    system = f"{toolchain.machine}-{platform.system().lower()}"
    return out.resolve() / ".build" / f"torch-stable-abi{major}{minor}-{toolchain.label}-{system}"


def metadata(toolchain: Toolchain, name: str, files: dict[str, bytes]) -> bytes:
    general = manifest.read()["general"]
    hashes = {
        path: base64.b64encode(hashlib.sha256(content).digest()).decode()
        for path, content in files.items()
    }
    fields = {
        **{key: general[key] for key in ("name", "version", "license")},
        "id": name,
        "python-depends": [],
        "backend": {"type": toolchain.backend, "archs": toolchain.archs or None},
        "digest": {"algorithm": "sha256", "files": hashes},
    }
    return json.dumps(fields, indent=2).encode()


def build_variant(toolchain: Toolchain, out: Path = ROOT, jobs: int | None = None) -> Path:
    """Returns out/build/<variant>. Objects stay in out/.build/<variant> for the next build."""
    work = work_folder(toolchain, out)
    name, library = build_library(toolchain, work, jobs)
    package = ROOT / "torch-ext" / manifest.package_name()
    files = {p.relative_to(package).as_posix(): p.read_bytes() for p in package.rglob("*.py")}
    files["_ops.py"] = ops_module(name, f"from . import {name}", [toolchain])
    files[f"{name}.abi3.so"] = library.read_bytes()
    files["metadata.json"] = metadata(toolchain, name, files)

    # Made anew: the loader refuses a stray file, and a running process keeps its old library.
    variant = out.resolve() / "build" / work.name
    shutil.rmtree(variant, ignore_errors=True)
    write_files(variant, files)
    return variant
