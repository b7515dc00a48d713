#!/usr/bin/env bash
# Runs the tests under the oldest torch that the package supports, and then under the newest.
# Each has a virtual environment of several gigabytes, in $VENVS. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/../scripts/environment.sh"

enter_venv build
pip_install uv
uv=$(python -c 'import uv; print(uv.find_uv_bin())')
venvs=${VENVS:-$root/.build}

# test_under NAME REQUIREMENT PYTEST_ARGUMENT...
test_under() (
  set -e
  local venv=$venvs/torch-$1 variant_root=$root/.build/under-torch-$1
  [[ -e $venv/bin/activate ]] || "$uv" venv --quiet --seed --python python "$venv"
  # shellcheck source=/dev/null
  source "$venv/bin/activate"
  "$uv" pip install --quiet --upgrade-package torch "$2" -r scripts/requirements/test.txt
  python -c 'import torch; print("Under torch", torch.__version__)'
  build_for_this_machine
  LOCAL_KERNELS="kernels-community/causal-conv1d=$variant_root" run_tests "${@:3}"
)

set +e # A failure under one torch doesn't hide those under the other.
test_under oldest 'torch==2.10.*' "$@"
oldest=$?
test_under newest torch "$@"
exit $((oldest || $?))
