"""The inspection of AMD code objects finds the faults that it is meant to."""

import pytest

from buildlib import MissingToolchain, output_of
from buildlib.code_objects import kernels_in
from buildlib.kernel_designs import faults_of
from buildlib.rocm import find_rocm, rocm_toolchain

ARCHS = ["gfx906", "gfx942", "gfx1030", "gfx1201"]
SOURCE = """
#include <hip/hip_runtime.h>
enum { kSound, kNarrow, kScratch };

template <int kFault>
__global__ void channel_first_forward_kernel(const uint4* x, uint4* out) {
  uint4 span = x[threadIdx.x];
  if (kFault == kNarrow) span = make_uint4(span.x, 0, 0, 0);
  if (kFault == kScratch) {
    volatile unsigned table[64];
    table[span.x] = span.y;
    span.z = table[span.z + span.w];
  }
  out[threadIdx.x] = span;
}

template __global__ void channel_first_forward_kernel<kSound>(const uint4*, uint4*);
template __global__ void channel_first_forward_kernel<kNarrow>(const uint4*, uint4*);
template __global__ void channel_first_forward_kernel<kScratch>(const uint4*, uint4*);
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
    faults = {k.parameters[0]: list(faults_of(k)) for k in kernels if k.arch == arch}
    assert faults["0"] == []
    assert faults["1"] == ["has 0 loads of 16 bytes or more, where its design has 1"]
    assert [fault.split()[-1] for fault in faults["2"]] == ["scratch"]
