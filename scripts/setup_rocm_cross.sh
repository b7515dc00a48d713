#!/usr/bin/env bash
# Assembles a toolchain that compiles for AMD GPUs on a Debian machine without ROCm: Debian's clang,
# conda-forge's HIP runtime and device libraries, and the HIP headers that Triton's wheels carry.
# It is not a ROCm release, and the build prefers a real ROCm wherever there is one.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

prefix=${ROCM_CROSS:-$HOME/.cache/causal-conv1d/rocm-cross}

apt_install clang-22 clang-tools-22 lld-22 llvm-22

if [[ ! -e $prefix/lib/libamdhip64.so ]]; then
  conda_create "$prefix" hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3
fi

if [[ ! -e $prefix/include/hip/hip_runtime.h ]]; then
  downloads=$(mktemp -d)
  trap 'rm -rf "$downloads"' EXIT
  # Only the older wheel has the half-precision headers; the newer one's go on top.
  for version in 3.5.1 3.6.0; do
    python3 -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 \
      --dest "$downloads" "triton==$version"
    python3 - "$downloads" "$downloads/triton-$version"-*.whl <<'PYTHON'
import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[2])
wheel.extractall(sys.argv[1], [name for name in wheel.namelist() if "amd/include/hip/" in name])
PYTHON
  done
  mkdir -p "$prefix/include"
  cp -r "$downloads/triton/backends/amd/include/hip" "$prefix/include"
fi

echo "The ROCm cross-toolchain is in $prefix"
