"""The hooks by which pip, uv and other installers build the package (PEP 517 and PEP 660).

They compile what build.toml declares, and leave the archives and their metadata to setuptools.
"""

from __future__ import annotations

import os
from typing import Any

from setuptools import build_meta

from . import installed_torch, manifest
from .backends import compiles_anything, wheel_toolchains
from .distribution import build_in_place, built_files, check_setuptools, project

Settings = dict[str, Any]

check_setuptools()


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    if not compiles_anything():
        return []
    torch = manifest.read("pyproject.toml")["project"]["dependencies"]
    return ["ninja"] if installed_torch.find() else ["ninja", *torch]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Settings | None = None
) -> str:
    """Lets an installer resolve the dependencies without compiling."""
    target = os.path.abspath(metadata_directory)
    with project():
        return build_meta.prepare_metadata_for_build_wheel(target, config_settings)


get_requires_for_build_editable = get_requires_for_build_wheel
prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: object = None
) -> str:
    target = os.path.abspath(wheel_directory)
    with project(built_files(wheel_toolchains())):
        return build_meta.build_wheel(target, config_settings)


def build_editable(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: object = None
) -> str:
    """Ignores `editable_mode`, as setuptools' other modes would point into the temporary folder."""
    target = os.path.abspath(wheel_directory)
    build_in_place(wheel_toolchains())
    with project(editable=True):
        return build_meta.build_editable(target)


def build_sdist(sdist_directory: str, config_settings: Settings | None = None) -> str:
    target = os.path.abspath(sdist_directory)
    with project():
        return build_meta.build_sdist(target, config_settings)
