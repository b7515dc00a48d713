"""The case table, on every device and backend."""

import pytest

from support.table import GROUPS
from support.triton_interpreter import with_few_rows

CASES = [
    pytest.param(case, id=f"{name}-{case}", marks=[pytest.mark.kernels_ci] * (name == "models"))
    for name, cases in GROUPS.items()
    for case in cases
]


@pytest.mark.parametrize("case", CASES)
def test_matches_the_oracle(kernel, target, case):
    if target.is_interpreted_triton:
        case = with_few_rows(case)
    case.check(kernel, target.device)
