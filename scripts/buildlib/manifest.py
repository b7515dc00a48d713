"""build.toml, the one list of sources and flags."""

import sys
from functools import cache
from typing import Any

from . import ROOT, major_minor

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Section = dict[str, Any]


@cache
def read(name: str = "build.toml") -> Section:
    return tomllib.loads((ROOT / name).read_text(encoding="utf-8"))


def package_name() -> str:
    return read()["general"]["name"].replace("-", "_")


def stable_abi(backend: str) -> tuple[int, ...]:
    return major_minor(read()["torch"]["stable-abi"][backend])


def kernel_sections(backend: str) -> list[Section]:
    return [s for s in read()["kernel"].values() if s["language"] == f"cpp-{backend}"]


def sections(backend: str) -> list[Section]:
    """All that goes into one backend's library: its kernels and the binding."""
    return [*kernel_sections(backend), read()["torch"]]


def files(backend: str) -> list[str]:
    return sorted({name for section in sections(backend) for name in section["src"]})
