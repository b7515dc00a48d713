"""Writes the wheel and the source archive, described by pyproject.toml."""

from __future__ import annotations

import base64
import hashlib
import io
import sysconfig
import tarfile
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from . import ROOT, manifest
from .backends import BACKENDS
from .library import build_library
from .package import package_files
from .toolchain import Toolchain

# Beside the files that build.toml lists, a source archive holds all that a wheel is built from.
SOURCE_PATTERNS = (
    "LICENSE",
    "README.md",
    "*.toml",
    "scripts/*.*",
    "scripts/buildlib/*.*",
    "scripts/requirements/*",
    "torch-ext/**/*.py",
)


def project() -> manifest.Section:
    return manifest.read("pyproject.toml")["project"]


def stem() -> str:
    return f"{manifest.package_name()}-{project()['version']}"


def core_metadata() -> bytes:
    fields = [
        ("Metadata-Version", "2.2"),
        ("Name", project()["name"]),
        ("Version", project()["version"]),
        ("Summary", project()["description"]),
        ("License", project()["license"]),
        ("Requires-Python", project()["requires-python"]),
        *(("Requires-Dist", requirement) for requirement in project()["dependencies"]),
        ("Description-Content-Type", "text/markdown"),
    ]
    header = "".join(f"{name}: {value}\n" for name, value in fields)
    return f"{header}\n".encode() + (ROOT / project()["readme"]).read_bytes()


def installed_files(toolchains: Sequence[Toolchain]) -> dict[str, bytes]:
    """The package with a library from each toolchain. Its loader picks among them."""
    libraries, files = {}, {}
    for toolchain in toolchains:
        with tempfile.TemporaryDirectory() as work:
            name, library = build_library(toolchain, Path(work))
            files[f"{name}.abi3.so"] = library.read_bytes()
        libraries[toolchain.backend] = (name, list(toolchain.archs))
    package = manifest.package_name()
    files |= package_files(namespace=package, libraries=f"LIBRARIES = {libraries!r}")
    return {f"{package}/{path}": content for path, content in files.items()}


def record_line(path: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
    return f"{path},sha256={digest},{len(content)}\n"


def write_wheel(toolchains: Sequence[Toolchain], folder: Path) -> Path:
    system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    tag = f"cp39-abi3-{system}" if toolchains else "py3-none-any"
    info = f"{stem()}.dist-info"
    files = installed_files(toolchains)
    files[f"{info}/METADATA"] = core_metadata()
    files[f"{info}/LICENSE"] = (ROOT / "LICENSE").read_bytes()
    files[f"{info}/WHEEL"] = (
        f"Wheel-Version: 1.0\nGenerator: {project()['name']}\n"
        f"Root-Is-Purelib: {'false' if toolchains else 'true'}\nTag: {tag}\n"
    ).encode()
    record = "".join(record_line(*file) for file in files.items()) + f"{info}/RECORD,,\n"
    files[f"{info}/RECORD"] = record.encode()

    wheel = folder / f"{stem()}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, content in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return wheel


def write_sdist(folder: Path) -> Path:
    paths = {ROOT / name for backend in BACKENDS for name in manifest.files(backend)}
    paths |= {path for pattern in SOURCE_PATTERNS for path in ROOT.glob(pattern)}
    sdist = folder / f"{stem()}.tar.gz"
    with tarfile.open(sdist, "w:gz") as archive:
        for path in sorted(paths):
            archive.add(path, f"{stem()}/{path.relative_to(ROOT).as_posix()}")
        metadata, entry = core_metadata(), tarfile.TarInfo(f"{stem()}/PKG-INFO")
        entry.size = len(metadata)
        archive.addfile(entry, io.BytesIO(metadata))
    return sdist
