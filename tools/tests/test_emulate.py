"""The emulator sees planted faults. A new compiler could silence any of its checks."""

import os
import subprocess
import sys

import pytest

from buildlib import MissingToolchain
from tools import emulate

# What must be printed on at least one card.
FAULTS = {
    "none": "right",
    "no barrier": "wrong",
    "no wait": "wrong",
    "unset shared": "wrong",
    "past shared": "global-buffer-overflow",
    "past the end": "heap-buffer-overflow",
    "before the start": "heap-buffer-overflow",
    "misaligned vector": "misaligned address",
    "misaligned copy": "misaligned address",
}
CALL = """
import ctypes, sys
print("right" if ctypes.CDLL(sys.argv[1]).sums_right(sys.argv[2].encode()) else "wrong")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    try:
        clang, runtime = emulate.find_clang()
    except MissingToolchain as error:
        pytest.skip(str(error))
    toolchain, work = emulate.emulator_toolchain(clang), tmp_path_factory.mktemp("emulator")
    for command in (
        (*toolchain.gpu, "-c", emulate.EMULATOR / "faults.cu", "-o", "faults.o"),
        (*toolchain.link, "faults.o", "-o", "faults.so"),
    ):
        subprocess.run(command, cwd=work, check=True)

    def run(fault, card):
        command = sys.executable, "-c", CALL, work / "faults.so", fault
        environment = os.environ | emulate.variables(runtime, card)
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        return result.stdout + result.stderr

    return run


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault(run, fault):
    enough = all if fault == "none" else any
    assert enough(FAULTS[fault] in run(fault, card) for card in emulate.CARDS)
