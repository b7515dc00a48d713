"""Builds for the oldest and newest capability that nvcc has, and imports the library."""

from buildlib import ROOT, exit_on_build_error
from buildlib.cuda import capabilities_of, cuda_toolchain, find_nvcc
from buildlib.gpu_library import check_registration
from buildlib.variant import build_variant

with exit_on_build_error():
    oldest, *_, newest = capabilities_of(find_nvcc())
    print(f"Building for {oldest} and {newest}", flush=True)
    check_registration(build_variant(cuda_toolchain([oldest, newest]), ROOT / ".build/check"))
