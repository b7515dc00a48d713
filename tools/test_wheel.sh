#!/usr/bin/env bash
# Installs WHEEL with no compiler on the path, and tests it under the torch of the current `python`.
# It changes no environment. Further arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/../scripts/environment.sh"

[[ -f ${1:-} ]] || die "usage: $0 WHEEL [PYTEST_ARGUMENT...]"
python=$(python -c 'import sys; print(sys.executable)') site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
PATH=$site "$python" -m pip install --quiet --no-deps --no-index --target "$site" "$1"
PATH=$site PYTHONPATH=$site "$python" -m causal_conv1d | tee "$site/report"
! grep --quiet because "$site/report" || die "a device here has no native library in the wheel"

# With this file, `kernels` loads the installed package for the tests as it would a variant.
cat >"$site/causal_conv1d/metadata.json" <<'JSON'
{"name": "causal-conv1d", "id": "causal_conv1d_wheel", "version": 3, "license": "BSD-3-Clause",
 "python-depends": [], "backend": {"type": "cpu"}}
JSON
cd "$root"
LOCAL_KERNELS="kernels-community/causal-conv1d=$site/causal_conv1d" run_tests "${@:2}"
