"""The hub's version is the same wherever it is named."""

import re

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from buildlib import ROOT, manifest, output_of

HUB_VERSION = manifest.read()["general"]["version"]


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
