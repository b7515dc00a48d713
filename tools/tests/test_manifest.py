"""build.toml says what kernel-builder accepts, what is on disk, and the version that is named."""

import re

import pytest
from kernels._rust import Build
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from buildlib import ROOT, manifest, output_of
from buildlib.backends import BACKENDS

HUB_VERSION = manifest.read()["general"]["version"]


def test_the_builders_parser_accepts_it():
    assert {str(name).lower() for name in Build.open(ROOT).general.backends} == set(BACKENDS)


def test_it_lists_exactly_the_native_files_on_disk():
    on_disk = {
        path.relative_to(ROOT).as_posix()
        for folder in ("causal-conv1d", "torch-ext")
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and path.suffix not in (".py", ".pyc", ".pyi", ".typed", ".so")
    }
    assert {name for backend in BACKENDS for name in manifest.files(backend)} == on_disk


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_backend_lists_every_header_that_it_includes(backend):
    listed = {ROOT / name for name in manifest.files(backend)}
    for section in manifest.sections(backend):
        for name in section["src"]:
            folders = [(ROOT / name).parent, *(ROOT / folder for folder in section["include"])]
            for header in re.findall(r'#include "(.*)"', (ROOT / name).read_text()):
                candidates = {(folder / header).resolve() for folder in folders}
                assert header == "registration.h" or candidates & listed, f"{name}: {header}"


def test_both_vendors_build_the_same_sources():
    assert any(name.endswith(".cu") for name in manifest.files("cuda"))
    assert manifest.files("rocm") == manifest.files("cuda")


def test_no_cu_file_has_a_min_or_max_that_hipify_would_replace():
    """HIP's ::min and ::max are not constexpr. A call with an explicit type is left alone."""
    sources = [name for name in manifest.files("rocm") if name.endswith(".cu")]
    assert not [n for n in sources if re.search(r"std::(min|max)\(", (ROOT / n).read_text())]


def test_the_root_has_no_python_file_to_clash_with_the_builders_setup_py():
    assert list(ROOT.glob("*.py")) == []


def test_the_package_names_the_hubs_version_and_meets_pins_on_the_original():
    source = (ROOT / "torch-ext/causal_conv1d/__init__.py").read_text()
    version = Version(re.search(r'^__version__ = "(.*)"', source, re.MULTILINE)[1])
    assert version.local == f"hub.{HUB_VERSION}"
    assert all(version in SpecifierSet(pin) for pin in ("~=1.5", ">=1.4.0", "==1.7.0", "<2"))
    assert "version" not in manifest.read("pyproject.toml")["project"]


def test_every_page_and_program_loads_the_declared_version():
    pattern = r"(?<![\w-])(version=|--version )\K\d+\b"
    found = output_of("git", "-C", ROOT, "grep", "-IPo", pattern).splitlines()
    named = [line.split(":") for line in found]
    assert {"README.md", "CARD.md", "tests/conftest.py"} <= {name for name, _ in named}
    assert [(name, number) for name, number in named if int(number) != HUB_VERSION] == []
