"""Translates the .cu files to HIP with torch's hipify, called as kernel-builder calls it."""

import importlib.util
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from . import ROOT, BuildError, installed_torch, write_files


def torch_hipify() -> ModuleType:
    """Loaded apart from torch, which an isolated pip build can see but not import."""
    spec = importlib.util.spec_from_file_location(
        "torch_hipify", installed_torch.folder() / "utils/hipify/__init__.py"
    )
    assert spec is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{spec.name}.hipify_python")


def hipify(names: Sequence[str], work: Path) -> dict[str, Path]:
    """Writes the translation under work/hip, and returns the file that stands for each name."""
    paths = {name: work / "hip" / name for name in names}
    # Hipify trusts what an earlier run left, so it works on a new copy each time.
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary).resolve()
        write_files(copy, {name: (ROOT / name).read_bytes() for name in names})
        sources = {name: str(copy / name) for name in names if name.endswith(".cu")}
        results = torch_hipify().hipify(
            project_directory=str(copy),
            output_directory=str(copy),
            extra_files=list(sources.values()),
            is_pytorch_extension=True,
            hipify_extra_files_only=True,
            show_progress=False,
        )
        for name, source in sources.items():
            translation = Path(results[source].hipified_path)
            if translation.suffix != ".hip":
                raise BuildError(
                    f"hipify leaves {name} unchanged, so kernel-builder would find no .hip file "
                    "to compile: make it a .cpp file, or include <cuda_runtime.h> in it"
                )
            paths[name] = work / "hip" / translation.relative_to(copy)
        files = filter(Path.is_file, copy.rglob("*"))
        write_files(work / "hip", {str(f.relative_to(copy)): f.read_bytes() for f in files})
    return paths
