"""Presents the package to setuptools, as an ordinary project in a new temporary folder.

The checkout can't be that project. Its root may hold no setup.py, as kernel-builder writes its own,
and a deleted module would live on in the build folder that setuptools leaves there.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import setuptools

from . import ROOT, BuildError, major_minor, manifest, write_files
from .backends import BACKENDS
from .library import build_library, ops_module
from .toolchain import Toolchain

PACKAGE = f"torch-ext/{manifest.package_name()}"
TOP_LEVEL_MODULES = "torch-ext/pip"  # The hub has no place for these.
# Beside the files that build.toml lists, a source archive holds all that a wheel is built from.
SOURCE_PATTERNS = (
    "LICENSE",
    "README.md",
    "*.toml",
    "scripts/buildlib/*.*",
    "torch-ext/**/*.py",
    f"{PACKAGE}/py.typed",
)


def check_setuptools() -> None:
    """Without build isolation, no installer enforces pyproject.toml's requirements."""
    oldest = (64, 0) if find_spec("wheel") else (70, 1)
    if major_minor(setuptools.__version__) < oldest:
        raise BuildError(
            f"setuptools {setuptools.__version__} is too old: pip install 'setuptools>=70.1'"
        )


def source_files() -> dict[str, bytes]:
    names = {name for backend in BACKENDS for name in manifest.files(backend)}
    names |= {path.relative_to(ROOT).as_posix() for p in SOURCE_PATTERNS for path in ROOT.glob(p)}
    names.discard(f"{PACKAGE}/_ops.py")  # An editable install leaves one.
    return {name: (ROOT / name).read_bytes() for name in names}


def built_files(toolchains: Sequence[Toolchain]) -> dict[str, bytes]:
    """A library from each toolchain, and the `_ops.py` that lists them for the loader."""
    libraries, files = {}, {}
    for toolchain in toolchains:
        with tempfile.TemporaryDirectory() as work:
            name, library = build_library(toolchain, Path(work))
            files[f"{PACKAGE}/{name}.abi3.so"] = library.read_bytes()
        libraries[toolchain.backend] = (name, list(toolchain.archs))
    # Exported programs name their ops by this namespace, so it is the same in every build.
    ops = ops_module(manifest.package_name(), f"LIBRARIES: dict = {libraries!r}", toolchains)
    return files | {f"{PACKAGE}/_ops.py": ops}


def build_in_place(toolchains: Sequence[Toolchain]) -> None:
    files = built_files(toolchains)
    # Removed and not overwritten, so that a running process keeps its old library.
    for library in (ROOT / PACKAGE).glob("*.abi3.so"):
        library.unlink()
    write_files(ROOT, files)


def setup(native: bool, editable: bool) -> None:
    """The project's setup.py. It adds to pyproject.toml what depends on the build."""

    class Distribution(setuptools.Distribution):
        def has_ext_modules(self) -> bool:
            return native

    name, tree = manifest.package_name(), ROOT if editable else Path()
    subpackages = setuptools.find_packages(tree / PACKAGE)
    modules = {p.stem: str(p.with_suffix("")) for p in (tree / TOP_LEVEL_MODULES).glob("*.py")}
    setuptools.setup(
        distclass=Distribution,
        license=manifest.read()["general"]["license"],
        # An editable install takes "" as relative, so each module is named too.
        package_dir={"": TOP_LEVEL_MODULES, name: str(tree / PACKAGE), **modules},
        packages=[name, *(f"{name}.{subpackage}" for subpackage in subpackages)],
        py_modules=list(modules),
        package_data={name: ["py.typed", "*.abi3.so"]},
        options={
            "egg_info": {"egg_base": "."},
            "bdist_wheel": {"py_limited_api": native and "cp39"},
        },
    )


@contextmanager
def project(built: dict[str, bytes] | None = None, editable: bool = False) -> Iterator[None]:
    """Enters a copy of the sources with the `built` files added."""
    files = source_files() | (built or {})
    native = any(name.endswith(".so") for name in files)
    files["MANIFEST.in"] = b"graft .\nexclude MANIFEST.in setup.py\n"
    files["setup.py"] = f"from {__name__} import setup\nsetup({native}, {editable})\n".encode()
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), files)
        previous = os.getcwd()
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(previous)
