#!/usr/bin/env bash
# Tests the plug-ins inside the real vLLM and SGLang, which it installs in .build/engines (1.5 GB).
# Arguments name suites in tests/engines.
# $ENGINES replaces the pinned releases: "vllm==0.33.0", or "vllm sglang" for the newest.
set -euo pipefail
source "$(dirname "$0")/../scripts/environment.sh"

enter_venv test
pip_install uv
build_for_this_machine
venv=$root/.build/engines

# The engines' pins stay out of the main environment, whose torch and pytest this one borrows.
[[ -e $venv/bin/python ]] || python -m venv --without-pip "$venv"
{
  echo "$root"/.venv/lib/python*/site-packages
  torch_folder python
} >"$(echo "$venv"/lib/python*/site-packages)/borrowed.pth"
install() {
  python -m uv pip install --quiet --python "$venv/bin/python" "$@"
}
install --no-deps -r scripts/requirements/engines.txt
install --excludes <(printf '%s\n' torch vllm sglang) -r scripts/requirements/engines.txt
# shellcheck disable=SC2086
[[ -z ${ENGINES:-} ]] || install --no-deps --upgrade $ENGINES
python -m uv pip freeze --python "$venv/bin/python" | grep -E '^(vllm|sglang)=='
# For its entry points. The tests take the kernels from build/, so nothing is compiled again.
CAUSAL_CONV1D_BACKENDS=none install --no-deps --reinstall --no-cache .

suites=("$@")
(($#)) || suites=(vllm_generate sglang vllm)
unset PYTHONDONTWRITEBYTECODE # Each suite would compile the engines' sources again.
export OMP_NUM_THREADS=1

# Two suites at a time, each printed in one piece.
run_suite() {
  local output status=0
  output=$("$venv/bin/python" -m pytest --quiet "tests/engines/test_$1.py" 2>&1) || status=1
  printf '%s:\n%s\n' "$1" "$output"
  return $status
}
export -f run_suite
export venv
# shellcheck disable=SC2016
printf '%s\n' "${suites[@]}" | xargs --max-procs 2 -I {} bash -c 'run_suite "$1"' _ {}
