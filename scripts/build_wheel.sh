#!/usr/bin/env bash
# Builds into FOLDER one manylinux_2_28 wheel, for every Python and every torch from 2.10.
# It installs its own toolchain in .build/wheel, and needs no GPU. See docs/publishing.md.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

[[ $# == 1 && $1 != -* ]] || die "usage: $0 FOLDER"
export CAUSAL_CONV1D_BACKENDS=${CAUSAL_CONV1D_BACKENDS:-cpu,cuda}
export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-7.5 8.0 9.0 10.0 12.0+PTX}

host=$root/.build/wheel/host machine=$(uname -m)
export PATH=$host/bin:$PATH PYTHONNOUSERSITE=1 CXX=$machine-conda-linux-gnu-g++
if [[ ! -e $host/bin/$CXX ]]; then
  linux=linux-${machine/x86_64/64}
  conda_create "$host" "gxx_impl_$linux=13" "sysroot_$linux=2.28" binutils patchelf python=3.11 pip
fi
rm -f "$host"/lib/gcc/*/*/specs # It would put this folder in each library's search path.
pip_install auditwheel kernel-abi-check ninja "setuptools>=70.1"
pip_install --no-deps torch==2.13.0 # For its headers. build.toml names the ABI.

if [[ $CAUSAL_CONV1D_BACKENDS == *cuda* ]]; then
  # The last of CUDA 12, whose code runs on the drivers of both CUDA 12 and 13.
  export CUDA_HOME=$root/.build/wheel/cuda NVCC_CCBIN=$CXX
  [[ -e $CUDA_HOME/bin/nvcc ]] || conda_create "$CUDA_HOME" cuda-nvcc-impl=12.9
fi
sysroot=$("$CXX" -print-sysroot)
export HIPFLAGS="--offload-compress --sysroot=${sysroot@Q} ${HIPFLAGS:-}" LDFLAGS="-s ${LDFLAGS:-}"
CXX+=" -static-libstdc++" # The systems of manylinux_2_28 have an older one than g++ 13 needs.

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python -m pip wheel --verbose --no-deps --no-build-isolation --wheel-dir "$work" "$root"

# The ABI check of the hub's builder. auditwheel doesn't look at Python's symbols.
python -m zipfile --extract "$work"/*.whl "$work/files"
python - "$work"/files/*/*.so <<'PYTHON'
import sys, kernel_abi_check
for path in sys.argv[1:]:
    library = kernel_abi_check.ObjectFile(path)
    if symbols := library.check_python_abi("3.9") + library.check_manylinux("manylinux_2_28"):
        sys.exit(f"error: {path} needs symbols outside its ABI: {symbols}")
PYTHON
# Torch has loaded these libraries by the time that ours is imported.
auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir "$1" \
  --exclude 'libtorch*' --exclude 'libamdhip64*' "$work"/*.whl

# This nvcc may spill where CI's doesn't. --only leaves out the import, which needs all of torch.
if [[ $CAUSAL_CONV1D_BACKENDS == *cuda* && $TORCH_CUDA_ARCH_LIST == *9.0* ]]; then
  cd "$root" && python -m tools.check_cuda 9.0 --only . --out .build/wheel/check
fi
