"""Lays a library and the Python package out as the hub does, in build/<variant>."""

from __future__ import annotations

import base64
import hashlib
import json
import platform
import shutil
from pathlib import Path

from . import ROOT, manifest, write_files
from .library import build_library, module_name
from .package import package_files
from .toolchain import Toolchain


def variant_name(toolchain: Toolchain) -> str:
    major, minor = manifest.stable_abi(toolchain.backend)
    system = f"{toolchain.machine}-{platform.system().lower()}"
    return f"torch-stable-abi{major}{minor}-{toolchain.label}-{system}"


def work_folder(toolchain: Toolchain, out: Path) -> Path:
    return out.resolve() / ".build" / variant_name(toolchain)


def metadata(toolchain: Toolchain, name: str, files: dict[str, bytes]) -> bytes:
    general = manifest.read()["general"]
    hashes = {
        path: base64.b64encode(hashlib.sha256(content).digest()).decode()
        for path, content in files.items()
    }
    archs = {"archs": toolchain.archs} if toolchain.archs else {}
    fields = {
        **{key: general[key] for key in ("name", "version", "license")},
        "id": name,
        "python-depends": [],
        "backend": {"type": toolchain.backend, **archs},
        "digest": {"algorithm": "sha256", "files": hashes},
    }
    return json.dumps(fields, indent=2).encode()


def build_variant(toolchain: Toolchain, out: Path = ROOT, jobs: int | None = None) -> Path:
    """Returns out/build/<variant>. Objects stay in out/.build/<variant> for the next build."""
    work = work_folder(toolchain, out)
    if any(section["src"] for section in manifest.kernel_sections(toolchain.kernels)):
        name, library = build_library(toolchain, work, jobs)
        files = package_files(name, f"from . import {name}")
        files[f"{name}.abi3.so"] = library.read_bytes()
    else:
        print(f"build.toml lists no {toolchain.kernels} sources: the variant is Python only")
        name = module_name(toolchain, work)
        files = package_files(name, "")
    files["metadata.json"] = metadata(toolchain, name, files)

    # Made anew: the loader refuses a stray file, and a running process keeps its old library.
    variant = out.resolve() / "build" / variant_name(toolchain)
    shutil.rmtree(variant, ignore_errors=True)
    write_files(variant, files)
    return variant
