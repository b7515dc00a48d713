# shellcheck shell=bash
# Functions that set a machine up, for the scripts beside this file and for .ci/run.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

die() {
  echo "error: $*" >&2
  exit 1
}

# Installs those of the named Debian packages that are missing.
apt_install() {
  dpkg -s "$@" >/dev/null 2>&1 && return
  command -v apt-get >/dev/null || die "install what Debian calls $*"
  local apt=(apt-get -qq)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" update
  "${apt[@]}" install --yes --no-install-recommends "$@"
}

# conda_create PREFIX PACKAGE...
conda_create() {
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    die "install micromamba, mamba or conda, to get ${*:2} from conda-forge"
  "$conda" create --quiet --yes --override-channels --channel conda-forge --prefix "$@"
}

pip_install() {
  python -m pip install --quiet --disable-pip-version-check "$@"
}

# Prints the site-packages folder of the given Python's torch, if that is 2.10 or newer.
torch_folder() {
  "$1" - 2>/dev/null <<'PYTHON'
from importlib.metadata import distribution
torch = distribution("torch")
assert [int(part) for part in torch.version.split(".")[:2]] >= [2, 10]
print(torch.locate_file(""))
PYTHON
}

# Activates .venv, made on first use, with scripts/requirements/$1.txt installed.
enter_venv() {
  local python=${PYTHON:-python3} borrowed
  cd "$root" || exit
  if [[ ! -e .venv/bin/activate ]]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
      die "torch needs Python 3.10 or newer: name one in PYTHON"
    "$python" -m venv .venv
    # A torch that is already installed is the one that suits this machine's GPU.
    if borrowed=$(torch_folder "$python"); then
      echo "$borrowed" >"$(echo .venv/lib/python*/site-packages)/borrowed_torch.pth"
    fi
  fi
  # shellcheck source=/dev/null
  source .venv/bin/activate
  echo "Installing what is missing from $root/.venv"
  torch_folder python >/dev/null || pip_install torch==2.13.0
  pip_install -r "scripts/requirements/$1.txt"
}

# Installs nvcc from PyPI if the machine has none, in the version of torch's CUDA where it has one.
ensure_nvcc() {
  local version
  PYTHONPATH=scripts python -c 'from buildlib.cuda import find_nvcc; find_nvcc()' 2>/dev/null &&
    return
  version=$(python -c 'import torch; print(torch.version.cuda or "13.0")')
  ((${version%%.*} >= 13)) || die "no nvcc: install the CUDA $version toolkit, or set CUDA_HOME"
  pip_install "cuda-toolkit[nvcc,crt,nvvm,cudart,cccl]==$version.*"
}

# Prints "cuda" or "rocm" if torch can use a GPU here, and otherwise "cpu".
usable_backend() {
  python -c 'import torch
print("cpu" if not torch.cuda.is_available() else "rocm" if torch.version.hip else "cuda")'
}

# Builds the variant for this machine's GPU, or for the CPU where torch can use no GPU.
# It goes under $variant_root, if the caller sets that.
build_for_this_machine() {
  local backend archs=
  backend=$(usable_backend)
  if [[ $backend == cuda ]]; then
    ensure_nvcc
  elif [[ $backend == rocm ]]; then
    archs=$(python -c 'from torch.cuda import device_count, get_device_properties as card
print(*(card(index).gcnArchName for index in range(device_count())))')
  elif [[ -e /dev/kfd || -e /dev/nvidiactl ]]; then
    echo "warning: this torch cannot use the GPU; install one that can, and delete .venv" >&2
  fi
  python scripts/build.py --out "${variant_root:-$root}" --backend "$backend" \
    ${archs:+--arch "$archs"}
}

# Up to 8 processes. Each keeps the memory of the model-sized tests, so it gets 3 GiB of a GPU.
run_tests() {
  local most
  most=$(python -c 'from torch import cuda
print(min(8, max(1, cuda.mem_get_info()[0] // (3 << 30))) if cuda.is_available() else 8)')
  python -m pytest --quiet --numprocesses auto --maxprocesses "$most" "$@"
}
