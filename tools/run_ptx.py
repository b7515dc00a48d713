"""Runs an older card's code on the card at hand, whose driver compiles the PTX.

The GPU tests and memcheck run with the older card's plans. Other arguments go to pytest.
"""

import argparse
import ctypes
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from buildlib import ROOT, manifest, output_of
from tools.check_cuda import OUT

ROUTES = {  # of a T4 and an A100
    "7.5": ("capability=75", "sm_count=40", "bytes_per_sm_cycle=5"),
    "8.0": ("capability=80", "sm_count=108", "bytes_per_sm_cycle=13"),
}
STEPS = "build", "jit", "test", "memcheck"


def jit(compiled: Path) -> None:
    """Has the driver compile one object's PTX into its cache."""
    fatbin = compiled.with_suffix(".fatbin")
    output_of("objcopy", "-O", "binary", "--only-section=.nv_fatbin", compiled, fatbin)
    driver = ctypes.CDLL("libcuda.so.1")
    context, library, module, count = (ctypes.c_void_p() for _ in range(4))
    if status := (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
        or driver.cuLibraryLoadData(
            ctypes.byref(library), fatbin.read_bytes(), *(None, None, 0) * 2
        )
        or driver.cuLibraryGetModule(ctypes.byref(module), library)
        or driver.cuModuleGetFunctionCount(ctypes.byref(count), module)
    ):
        raise RuntimeError(f"loading {compiled.name} gave the driver's error {status}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("capability", choices=ROUTES)
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    args, options = parser.parse_known_args()
    out = OUT / args.capability
    options += [f"--route={setting}" for setting in ROUTES[args.capability]]
    os.environ["LOCAL_KERNELS"] = f"{manifest.read()['general']['hub']['repo-id']}={out}"
    os.environ.update(CUDA_CACHE_PATH=str(out / "jit"), CUDA_CACHE_MAXSIZE=str(2**32 - 1))
    commands = {
        "build": [sys.executable, "-m", "tools.check_cuda", args.capability],
        "test": [sys.executable, "-m", "pytest", "--quiet", "-m", "gpu and native", *options],
        "memcheck": ["env", "TOOLS=memcheck", "bash", "tools/sanitize_cuda.sh", *options],
    }
    for step in args.steps:
        if step == "jit":  # Otherwise each of pytest's workers would compile each file, in turn.
            objects = sorted(out.glob(".build/**/*.cu.o"), key=os.path.getsize, reverse=True)
            with ProcessPoolExecutor(min(8, os.cpu_count() or 1), get_context("spawn")) as pool:
                list(pool.map(jit, objects))
        elif status := subprocess.run(commands[step], cwd=ROOT).returncode:
            sys.exit(status)


if __name__ == "__main__":
    main()
