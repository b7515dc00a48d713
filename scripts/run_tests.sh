#!/usr/bin/env bash
# Sets up .venv, builds the kernel for this machine and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

enter_venv test
build_for_this_machine
run_tests "$@"
