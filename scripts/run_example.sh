#!/usr/bin/env bash
# Sets up .venv, builds the kernel for this machine and runs a convolution.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

enter_venv build
build_for_this_machine
python scripts/example.py
