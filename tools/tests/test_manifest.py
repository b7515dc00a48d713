"""build.toml says what kernel-builder accepts, and what is on disk."""

import re

import pytest
from kernels._rust import Build

from buildlib import ROOT, manifest
from buildlib.backends import BACKENDS

BUILDER_ROCM_ARCHS = {
    *("gfx906", "gfx908", "gfx90a", "gfx942", "gfx950"),
    *("gfx1030", "gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"),
    *("gfx1200", "gfx1201"),
}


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


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_compiler_is_told_to_hide_symbols(backend):
    for section in manifest.sections(backend):
        assert "-fvisibility=hidden" in section["cxx-flags"]
        if section.get("language") == "cpp-cuda":
            assert "-Xcompiler=-fvisibility=hidden" in section["cuda-flags"]
        if section.get("language") == "cpp-rocm":
            assert "-fvisibility=hidden" in section["hip-flags"]


def test_both_vendors_build_the_same_sources():
    assert any(name.endswith(".cu") for name in manifest.files("cuda"))
    assert manifest.files("rocm") == manifest.files("cuda")


def test_no_cu_file_has_a_min_or_max_that_hipify_would_replace():
    """HIP's ::min and ::max are not constexpr. A call with an explicit type is left alone."""
    sources = [name for name in manifest.files("rocm") if name.endswith(".cu")]
    assert not [n for n in sources if re.search(r"std::(min|max)\(", (ROOT / n).read_text())]


def test_it_declares_every_amd_architecture_that_the_builder_knows():
    (section,) = manifest.kernel_sections("rocm")
    assert set(section["rocm-archs"]) == BUILDER_ROCM_ARCHS


def test_the_root_has_no_python_file_to_clash_with_the_builders_setup_py():
    assert list(ROOT.glob("*.py")) == []
