"""Checks, without a GPU, that a GPU library would load and serve every op."""

import ctypes
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from buildlib import BuildError, installed_torch, output_of

# Python supplies its own symbols, and only a GPU build of torch has the stream's.
SUPPLIED_LATER = re.compile(r"_?Py\w+|aoti_torch_get_current_cuda_stream")


def unresolved_symbols(library: Path, runtimes: Sequence[Path]) -> list[str]:
    folders = [installed_torch.folder() / "lib", *(runtime.parent for runtime in runtimes)]
    search_path = f"LD_LIBRARY_PATH={':'.join(map(str, folders))}"
    listing = output_of("env", search_path, "ldd", "-r", library)
    symbols = re.findall(r"undefined symbol: (\w+)", listing)
    return [symbol for symbol in symbols if not SUPPLIED_LATER.fullmatch(symbol)]


def check_registration(variant: Path, runtimes: Sequence[Path] = ()) -> Path:
    """Imports the variant's library, which needs the shared `runtimes`, and returns its path."""
    (library,) = variant.glob("*.abi3.so")
    if unresolved := unresolved_symbols(library, runtimes):
        raise BuildError(f"nothing defines {', '.join(unresolved)}")

    # Before torch, since a runtime may bring a newer C++ library than the system's.
    for runtime in runtimes:
        ctypes.CDLL(str(runtime))
    import torch

    name = library.name.partition(".")[0]
    spec = importlib.util.spec_from_file_location(name, library)
    assert spec is not None
    sys.setdlopenflags(os.RTLD_LAZY)
    importlib.util.module_from_spec(spec)

    ops = sorted(op for op in torch._C._dispatch_get_all_op_names() if op.startswith(f"{name}::"))
    # An op that takes no tensor serves every device.
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    ops = [op for op in ops if not has_kernel(op, "CompositeExplicitAutograd")]
    if not ops:
        raise BuildError(f"{library} defines no op")
    for op in ops:
        if not has_kernel(op, "CUDA"):
            raise BuildError(f"{op} has no kernel on the CUDA dispatch key")
    print("On the CUDA dispatch key:", *(op.partition("::")[2] for op in ops))
    return library
