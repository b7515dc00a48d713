"""The Python package's files, and the `_ops.py` that a build adds to them."""

from __future__ import annotations

from . import ROOT, manifest

OPS_MODULE = '''"""Written by the build."""

import torch

{libraries}

ops = torch.ops.{namespace}


def add_op_namespace_prefix(op_name: str) -> str:
    return f"{namespace}::{{op_name}}"
'''


def ops_module(namespace: str, libraries: str) -> bytes:
    """`libraries` is the statement by which `_ops.py` imports or lists the native libraries."""
    return OPS_MODULE.format(namespace=namespace, libraries=libraries).encode()


def package_files(namespace: str, libraries: str) -> dict[str, bytes]:
    """What a hub variant holds beside its library."""
    folder = ROOT / "torch-ext" / manifest.package_name()
    files = {p.relative_to(folder).as_posix(): p.read_bytes() for p in sorted(folder.rglob("*.py"))}
    return files | {"_ops.py": ops_module(namespace, libraries)}
