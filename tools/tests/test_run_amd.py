"""The checks of AMD's code see planted faults, and count as the listing and the compiler do."""

import os
import re
import subprocess
from types import SimpleNamespace

import pytest

from buildlib import ROOT, MissingToolchain, output_of
from buildlib.rocm import rocm_toolchain
from tools import run_amd
from tools.amd_interpreter.kernels import CARDS, waves_per_simd, write_kernels
from tools.code_objects import kernels_in

# What must be printed, and with which wave size or order. Elsewhere the sum is right.
FAULTS = {
    "none": ("right", {}),
    "a wave size of 32": ("wrong", {"wave size": 64}),
    "a wave size of 64": ("wrong", {"wave size": 32}),
    "no barrier": ("wrong", {"order": 1}),
    "unset LDS": ("wrong", {}),
    "a read past LDS": ("an access outside LDS", {}),
    "a read past the end": ("an access outside every tensor", {}),
    "a read before the start": ("an access outside every tensor", {}),
    "an unknown instruction": ("unknown instructions:\n  v_sin_f32", {}),
}


@pytest.fixture(scope="module", params=CARDS)
def planted(request, tmp_path_factory):
    """faults.cu, built for one architecture."""
    arch, out = request.param, tmp_path_factory.mktemp("planted")
    try:
        toolchain = rocm_toolchain([arch])
    except MissingToolchain as missing:
        pytest.skip(str(missing))
    runtime = run_amd.build_runtime(tmp_path_factory.getbasetemp() / "runtime")  # each worker's own
    source, program = ROOT / "tools/amd_interpreter/faults.cu", out / "faults"
    command = (*toolchain.gpu, "-Rpass-analysis=kernel-resource-usage", "-c", source)
    remarks = subprocess.run(command, cwd=out, capture_output=True, text=True, check=True).stderr
    output_of(toolchain.cxx[0], out / "faults.o", runtime, "-o", program)
    write_kernels(program, arch, out / "kernels")

    def run(fault, order=1, **variables):
        env = os.environ | run_amd.variables(runtime, out, arch, 0, order) | variables
        command = program, str(list(FAULTS).index(fault))
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        return result.stdout + result.stderr

    kernels, lanes = list(kernels_in(program)), CARDS[arch].wave_size
    return SimpleNamespace(run=run, kernels=kernels, remarks=remarks, lanes=lanes)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault(planted, fault, order):
    message, where = FAULTS[fault]
    shows = where.items() <= {"wave size": planted.lanes, "order": order}.items()
    assert (message if shows else "right") in planted.run(fault, order)


def test_spills_and_scratch_are_found(planted):
    faults = {(k.name, fault.split()[0]) for k in planted.kernels for fault in k.faults()}
    assert faults == {("indexes_an_array", "uses"), ("spills", "spills"), ("spills", "uses")}


def test_counts_are_of_the_instructions_that_ran(planted, tmp_path):
    log, profile = tmp_path / "log", tmp_path / "profile"
    planted.run("none", AMD_LAUNCH_LOG=log, AMD_PROFILE=profile)
    lines = re.findall(r"^ *(\d+)  (\w+)", profile.read_text(), re.MULTILINE)
    waves = 2 * 128 // planted.lanes
    assert sum(int(count) for count, name in lines if name == "s_endpgm") == waves
    vector = sum(int(count) for count, name in lines if name.startswith("v_"))
    # Each wave loads once and needs the value at once, and each block stores once.
    counts = [int(word) / planted.lanes for word in log.read_text().split()[1:4]]
    assert counts == [vector, waves + 2, waves]


def test_occupancy_is_the_compilers(planted):
    found = {k.name: waves_per_simd(k) for k in planted.kernels if "hungry" in k.name}
    remarks = re.findall(r"(?s)Name: (hungry\w+).*?\[waves/SIMD\]: (\d+)", planted.remarks)
    # The compiler gives the fullest SIMD, and we give the mean.
    assert remarks and found == pytest.approx({name: int(n) for name, n in remarks}, abs=0.5)
