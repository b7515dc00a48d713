"""The inspection of AMD code objects finds the faults that it is meant to."""

import pytest

from buildlib import MissingToolchain, output_of
from buildlib.rocm import find_rocm, rocm_toolchain
from tools.code_objects import kernels_in

ARCHS = ["gfx906", "gfx942", "gfx1030", "gfx1201"]
SOURCE = """
#include <hip/hip_runtime.h>

__global__ void sound(uint4* spans) { spans[threadIdx.x].x += 1; }

__global__ void indexes_an_array(uint4* spans) {
  uint4& span = spans[threadIdx.x];
  volatile unsigned table[64];
  table[span.x] = span.y;
  span.z = table[span.z + span.w];
}

__global__ __launch_bounds__(1024) void spills(volatile unsigned* words) {
  unsigned held[300];
#pragma unroll
  for (int i = 0; i < 300; ++i) held[i] = words[threadIdx.x];
#pragma unroll
  for (int i = 0; i < 300; ++i) words[threadIdx.x] = held[i];
}
"""


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    try:
        toolchain = rocm_toolchain(ARCHS)
    except MissingToolchain as missing:
        pytest.skip(str(missing))
    folder = tmp_path_factory.mktemp("planted")
    (folder / "planted.hip").write_text(SOURCE)
    output_of(*toolchain.gpu, "-c", folder / "planted.hip", "-o", folder / "planted.o")
    output_of(*toolchain.link, folder / "planted.o", "-o", folder / "planted.so")
    return kernels_in(folder / "planted.so", find_rocm())


@pytest.mark.parametrize("arch", ARCHS)
def test_planted_faults_are_found(kernels, arch):
    faults = {k.name: [fault.split()[0] for fault in k.faults()] for k in kernels if k.arch == arch}
    assert faults == {"sound": [], "indexes_an_array": ["uses"], "spills": ["spills", "uses"]}
