"""The checks of NVIDIA's code see planted faults, and know what fits on each card."""

import subprocess

import pytest

from buildlib import BuildError, MissingToolchain
from buildlib.cuda import find_nvcc
from tools.check_cuda import faults
from tools.ptxas import Usage, parse
from tools.sass.warps import Warps

SOURCE = """
namespace planted {
enum class Fault { kNone, kLocalArray, kShared };
template <typename T, Fault kFault>
__global__ void fast_sum_kernel(T* data, int index) {
  __shared__ T shared[kFault == Fault::kShared ? 10000 : 128];
  shared[threadIdx.x] = data[0];
  if constexpr (kFault == Fault::kLocalArray) {
    T local[256];
    for (int i = 0; i < index; ++i) local[i] = data[i];
    shared[threadIdx.x] = local[threadIdx.x];
  }
  __syncthreads();
  data[threadIdx.x] = shared[index];
}
template __global__ void fast_sum_kernel<float, Fault::kNone>(float*, int);
template __global__ void fast_sum_kernel<float, Fault::kLocalArray>(float*, int);
template __global__ void fast_sum_kernel<float, Fault::kShared>(float*, int);
}
"""


def test_planted_faults(tmp_path):
    try:
        nvcc = find_nvcc()
    except MissingToolchain as error:
        pytest.skip(str(error))
    (tmp_path / "planted.cu").write_text(SOURCE)
    command = nvcc, "-arch=sm_90", "-cubin", "-Xptxas=-v", "planted.cu"
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    kernels = sorted(parse(report.stderr))
    local, shared = (fault for usage in kernels for fault in faults(usage, "9.0", planned=6))
    assert local == "fast_sum<float, 1> keeps 1024 bytes in local memory"
    assert shared.startswith("fast_sum<float, 2> fits 5 blocks on an SM, not 6")


@pytest.mark.parametrize(("registers", "blocks"), [(32, 16), (33, 12), (168, 3), (169, 2)])
def test_registers_limit_the_blocks(registers, blocks):
    assert Usage("", registers, 0, 0).blocks_per_sm("9.0") == blocks


def test_a_warp_issues_what_any_of_its_threads_needs():
    code = ["S2R R0, SR_TID.X", "IADD3 R0, R0, -0x1, RZ", "ISETP.GT.AND P0, PT, R0, RZ, PT"]
    code += ["@P0 BRA `(.L1)", "BSYNC B0", "EXIT"]
    listing = "".join(f".L{i}:\n/*{i}0*/ {text} ;\n" for i, text in enumerate(code))
    turns = 31 + 63 + 95 + 127  # of each warp's last thread
    assert list(Warps([0], b"", []).run(listing).values()) == [4, turns, turns, turns, 4, 4]
    with pytest.raises(BuildError, match="lacks I2F"):
        Warps([0], b"", []).run(listing.replace("IADD3", "I2F"))
