"""The AMD interpreter sees planted faults, and counts as the listing and the compiler do."""

import json
import re
import subprocess
from itertools import product

import pytest

from buildlib import ROOT, MissingToolchain, output_of
from buildlib.rocm import rocm_toolchain
from tools import run_amd
from tools.amd_interpreter.build import SOURCES, build_runtime, environment

ARCHS = list(run_amd.BUDGETS)
CDNA = [arch for arch in ARCHS if arch.startswith("gfx9")]
RDNA = [arch for arch in ARCHS if arch not in CDNA]
ORDERS = (1, -1)
# What must be printed, on which architectures and in which orders. Elsewhere the sum is right.
FAULTS = {
    "none": ("right", ARCHS, ORDERS),
    "a wave size of 32": ("wrong", CDNA, ORDERS),
    "a wave size of 64": ("wrong", RDNA, ORDERS),
    "no barrier": ("wrong", ARCHS, [1]),
    "unset LDS": ("wrong", ARCHS, ORDERS),
    "a read past LDS": ("an access outside LDS", ARCHS, ORDERS),
    "a read past the end": ("an access outside every tensor", ARCHS, ORDERS),
    "a read before the start": ("an access outside every tensor", ARCHS, ORDERS),
    "an unknown instruction": ("unknown instructions:\n  v_sin_f32", ARCHS, ORDERS),
}
# Kernels that one resource limits, as (vector registers, bytes of LDS).
FOOTPRINTS = [(16, 4), (100, 4), (130, 4), (200, 4), (16, 15360), (16, 30720)]
HUNGRY_KERNELS = """
#include <hip/hip_runtime.h>
#define HUNGRY(registers, bytes)                                                 \\
  extern "C" __global__ __launch_bounds__(128) void hungry_##registers##_##bytes() { \\
    __shared__ char lds[bytes];                                                  \\
    asm volatile("" ::"v"(lds + threadIdx.x) : "v" #registers);                  \\
  }
#define LAUNCH(registers, bytes) \\
  (void)hipLaunchKernel((void*)hungry_##registers##_##bytes, 1, 128, nullptr, 0, nullptr);
"""


@pytest.fixture(scope="module")
def runtime():
    try:
        return build_runtime(ROOT / ".build/amd/interpreter")
    except MissingToolchain as missing:
        pytest.skip(str(missing))


def build(source, archs, runtime, program):
    """Returns the compiler's remarks."""
    toolchain = rocm_toolchain(archs)
    remarks = "-Rpass-analysis=kernel-resource-usage"
    command = (*toolchain.gpu, remarks, "-c", source, "-o", f"{program}.o")
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    output_of(toolchain.cxx[0], f"{program}.o", runtime, "-o", program)
    return result.stderr


@pytest.fixture(scope="module")
def run(runtime, tmp_path_factory):
    program = tmp_path_factory.mktemp("planted") / "faults"
    build(SOURCES / "faults.cu", ARCHS, runtime, program)

    def run(fault, arch, order=1, **variables):
        command = program, str(list(FAULTS).index(fault))
        env = environment(runtime, arch, order=order) | variables
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        return result.stdout + result.stderr

    return run


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault(run, fault):
    message, archs, orders = FAULTS[fault]
    for arch, order in product(ARCHS, ORDERS):
        shows = arch in archs and order in orders
        assert (message if shows else "right") in run(fault, arch, order), (arch, order)


def test_counts_are_of_the_instructions_that_ran(run, tmp_path):
    log, profile = tmp_path / "log", tmp_path / "profile"
    run("none", "gfx942", AMD_LAUNCH_LOG=log, AMD_PROFILE=profile)
    lines = re.findall(r"^ *(\d+)  (\w+)", profile.read_text(), re.MULTILINE)
    waves = 2 * 128 // 64
    assert sum(int(count) for count, name in lines if name == "s_endpgm") == waves
    vector = sum(int(count) for count, name in lines if name.startswith("v_"))
    launch = json.loads(log.read_text())
    assert launch["slots"] == 64 * vector > 0
    # Each wave loads once and needs the value at once, and each block stores once.
    assert (launch["stalls"], launch["accesses"]) == (64 * waves, 64 * (waves + 2))


@pytest.mark.parametrize("arch", ARCHS)
def test_occupancy_is_the_compilers(runtime, arch, tmp_path):
    source, program, log = tmp_path / "hungry.cu", tmp_path / "hungry", tmp_path / "log"
    kernels, launches = (" ".join(f"{m}{f}" for f in FOOTPRINTS) for m in ("HUNGRY", "LAUNCH"))
    source.write_text(f"{HUNGRY_KERNELS}{kernels}\nint main() {{ {launches} }}\n")
    remarks = build(source, [arch], runtime, program)
    subprocess.run(program, env=environment(runtime, arch) | {"AMD_LAUNCH_LOG": log}, check=True)
    found = [json.loads(line)["waves"] for line in log.read_text().splitlines()]
    wanted = list(map(int, re.findall(r"Occupancy \[waves/SIMD\]: (\d+)", remarks)))
    assert len(wanted) == len(FOOTPRINTS)
    # The compiler gives the fullest SIMD, and the runtime the mean.
    assert found == pytest.approx(wanted, abs=0.5)


@pytest.mark.parametrize(
    ("change", "faults"),
    [
        ({}, 0),
        ({"slots": 19}, 0),
        ({"slots": 20.1}, 1),
        ({"waves": 2.5}, 1),
        ({"accesses": 2}, 1),
        ({"stalls": 2}, 1),
    ],
)
def test_a_worse_count_is_over_budget(change, faults):
    budget = {"slots": 20, "waves": 3, "accesses": 1, "stalls": 1}
    assert len(list(run_amd.over_budget({"row": budget | change}, {"row": budget}))) == faults
