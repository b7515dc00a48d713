#!/usr/bin/env bash
# Runs the case table under NVIDIA's memcheck and racecheck, on the CUDA variant that is built.
# Arguments go to pytest. TOOLS names other tools, or one of the two.
set -euo pipefail
cd "$(dirname "$0")/.."

# Each tensor gets an allocation of its own, so that a read just past it shows.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1

for tool in ${TOOLS:-memcheck racecheck}; do
  options=(--tool "$tool" --kernel-name kns=causal_conv1d --error-exitcode 1 --launch-timeout 120)
  # Torch probes the driver with calls that may fail. The kernel checks its own calls.
  [[ $tool != memcheck ]] || options+=(--padding 256 --report-api-errors no)
  options+=(--max-connections 64) # one for each of pytest's workers
  compute-sanitizer "${options[@]}" python -m pytest --quiet -m "gpu and native" "$@" \
    tests/numerics/test_cases.py \
    tests/serving/test_wrong_indices.py \
    tests/numerics/test_known_faults.py::test_case \
    tests/numerics/test_properties.py::test_no_index_value_leads_outside_a_tensor
done
