"""Builds for the oldest and newest capability that nvcc has, and imports the library."""

import argparse

from buildlib import ROOT, exit_on_build_error
from buildlib.cuda import capabilities_of, cuda_toolchain, find_nvcc
from buildlib.variant import build_variant
from tools.gpu_library import check_registration

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--oldest", action="store_true", help="leave out the newest")
args = parser.parse_args()
with exit_on_build_error():
    oldest, *_, newest = capabilities_of(find_nvcc())
    capabilities = [oldest] if args.oldest else [oldest, newest]
    print("Building for", " and ".join(capabilities), flush=True)
    check_registration(build_variant(cuda_toolchain(capabilities), ROOT / ".build/check"))
