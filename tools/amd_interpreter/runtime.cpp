// Stands in for the HIP runtime: the few calls that the launch plans make. A launch runs to its end
// in the interpreter, on host memory, and a fault ends the process.
//
// The kernels are read from the folder AMD_KERNELS. Each launch adds a line of counts to the file
// AMD_LAUNCH_LOG, and to AMD_PROFILE, if that is set, how often each instruction ran.
#include <hip/hip_runtime_api.h>

#include <iomanip>
#include <mutex>
#include <utility>

#include "kernel.h"

using namespace amd;

namespace {

std::mutex one_at_a_time;
std::map<const void*, Kernel> kernels;  // by the address of the host's stub

void record(Kernel& kernel, const Counts& counts) {
  const u64 lanes = card.wave_size;
  std::ofstream(std::getenv("AMD_LAUNCH_LOG"), std::ios::app)
      << kernel.symbol << ' ' << counts.slots * lanes << ' ' << counts.accesses * lanes << ' '
      << counts.stalls * lanes << ' ' << kernel.waves_per_simd << '\n';
  if (const char* path = std::getenv("AMD_PROFILE")) {
    std::ofstream profile(path, std::ios::app);
    profile << kernel.name << ": " << kernel.vector_registers << " vector registers, "
            << kernel.lds_bytes << " bytes of LDS\n";
    for (auto& line : kernel.program.lines)
      profile << std::setw(10) << std::exchange(line.count, 0) << "  " << line.text << '\n';
  }
}

}  // namespace

extern "C" {

void* __hipRegisterFatBinary(void* wrapper) { return wrapper; }
void __hipUnregisterFatBinary(void*) {}
void __hipRegisterFunction(void*, const void* stub, char*, const char* symbol, ...) {
  kernels[stub].symbol = symbol;
}

// The stubs refer to it, but only a launch with <<< >>> calls them.
hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t*) { std::abort(); }

hipError_t hipLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments,
                           size_t dynamic_lds_bytes, hipStream_t) {
  const std::lock_guard lock(one_at_a_time);
  Kernel& kernel = kernels.at(stub);
  try {
    if (kernel.name.empty()) kernel.read(std::getenv("AMD_KERNELS"));
    if (grid.y * grid.z * block.y * block.z != 1 || dynamic_lds_bytes)
      throw Fault("the interpreter lacks a launch with several axes or with dynamic LDS");
    const u64 threads = u64{grid.x} * block.x;  // HIP counts them in 32 bits.
    if (threads == 0 || threads >> 32 || std::cmp_greater(block.x, kernel.most_threads))
      return hipErrorInvalidConfiguration;
    record(kernel, kernel.run(grid.x, block.x, arguments[0]));
    return hipSuccess;
  } catch (const Fault& fault) {  // An error code could pass for one that a test expects.
    const char* test = std::getenv("PYTEST_CURRENT_TEST");
    std::fprintf(stderr, "\nAMD interpreter: %s\nof %s\n%s\n", fault.what(), kernel.name.c_str(),
                 test ? test : "");
    std::_Exit(1);
  }
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  const bool is_size = attribute == hipDeviceAttributeWarpSize;
  if (!is_size && attribute != hipDeviceAttributeMultiprocessorCount) return hipErrorNotSupported;
  *value = is_size ? card.wave_size : card.sm_count;
  return hipSuccess;
}

const char* hipGetErrorString(hipError_t error) {
  return error == hipSuccess                     ? "no error"
         : error == hipErrorInvalidConfiguration ? "invalid configuration argument"
                                                 : "the AMD interpreter lacks this attribute";
}

}  // extern "C"
