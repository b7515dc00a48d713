#!/usr/bin/env bash
# Builds, tests and benchmarks on this machine's GPU, and prints a report to paste into an issue.
# A step that fails is part of the report, so the script carries on after it.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

enter_venv test
set +e

folder=.build/report
mkdir -p "$folder"
: >"$folder/report.md"

# section TITLE LINES COMMAND...: shows the command's output, and reports its last lines.
section() {
  outcome=passed
  (set -e && "${@:3}") 2>&1 | tee "$folder/$1.log" >&2
  ((PIPESTATUS[0] == 0)) || outcome=FAILED
  printf '### %s: %s\n\n~~~\n%s\n~~~\n\n' "$1" "$outcome" "$(tail -n "$2" "$folder/$1.log")" \
    >>"$folder/report.md"
}

describe_machine() {
  git describe --always --dirty 2>/dev/null || echo "not a git checkout"
  python - <<'PYTHON'
import platform, torch
print(f"{platform.platform()}, Python {platform.python_version()}")
print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, HIP {torch.version.hip}")
for index in range(torch.cuda.device_count()):
    print(torch.cuda.get_device_properties(index))
if not torch.cuda.is_available():
    print("This torch can use no GPU, so the tests ran on the CPU and there is no benchmark.")
PYTHON
}

section Machine 20 describe_machine
section Build 30 build_for_this_machine
if [[ $outcome == passed ]]; then
  section Tests 40 run_tests
  if [[ $(usable_backend) != cpu ]]; then
    section Benchmark 50 python -m benchmarks kernel --out "$folder"
    section Tuning 22 python -m benchmarks tuning --out "$folder"
  fi
fi

printf '\nThe report follows. It is also in %s, beside the whole logs.\n\n' "$root/$folder" >&2
cat "$folder/report.md"
[[ $(grep -c '^### .*: FAILED$' "$folder/report.md") == 0 ]]
