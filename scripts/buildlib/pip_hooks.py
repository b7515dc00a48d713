"""The hooks by which pip and other installers build the package (PEP 517).

They need only the standard library, so they also work where build isolation is off.
"""

from __future__ import annotations

from pathlib import Path

from . import distribution, exit_on_build_error, installed_torch
from .wheel_backends import compiles_anything, wheel_toolchains


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    with exit_on_build_error():
        if not compiles_anything():
            return []
    headers = [] if installed_torch.find() else distribution.project()["dependencies"]
    return ["ninja", *headers]


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    """Lets an installer resolve the dependencies without compiling."""
    info = Path(metadata_directory, f"{distribution.stem()}.dist-info")
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_bytes(distribution.core_metadata())
    return info.name


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    with exit_on_build_error():
        return distribution.write_wheel(wheel_toolchains(), Path(wheel_directory)).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    return distribution.write_sdist(Path(sdist_directory)).name
