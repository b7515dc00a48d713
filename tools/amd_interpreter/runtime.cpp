// Stands in for the HIP runtime: the few calls that the launch plans make. A launch runs to its end
// in the interpreter, on host memory, and a fault ends the process.
//
// With AMD_LAUNCH_LOG set, each launch adds a line of JSON to that file. With AMD_PROFILE set, it
// adds its listing there, with the number of times that each instruction ran.
#include <cxxabi.h>
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <fstream>
#include <mutex>
#include <optional>

#include "fault.h"
#include "kernel.h"

namespace amd {
namespace {

// Each source file has its own, so two kernels may share a name.
struct Module {
  const char* fat_binary;
  std::map<std::string, KernelCode> kernels;  // read on first use
};

struct Kernel {
  Module* module;
  std::string symbol;
  size_t number;
  std::optional<Program> program;

  const KernelCode& code() const {
    if (module->kernels.empty()) module->kernels = read_kernels(module->fat_binary);
    return module->kernels.at(symbol);
  }

  std::string name() const {
    char* demangled = abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
    const std::string name = demangled ? demangled : symbol;
    std::free(demangled);
    return name;
  }
};

std::mutex one_at_a_time;
std::deque<Module> modules;
std::map<const void*, Kernel> kernels;  // by the address of the host's stub

// An error code could pass for one that a test expects.
template <typename Body>
hipError_t with_kernel(const void* stub, Body body) {
  const std::lock_guard lock(one_at_a_time);
  Kernel& kernel = kernels.at(stub);
  try {
    return body(kernel);
  } catch (const Fault& fault) {
    const char* test = std::getenv("PYTEST_CURRENT_TEST");
    std::fprintf(stderr, "\nAMD interpreter: %s\nof %s\n%s\n", fault.what(), kernel.name().c_str(),
                 test ? test : "");
    std::_Exit(1);
  }
}

void record(const Kernel& kernel, const Footprint& block) {
  if (const char* path = std::getenv("AMD_LAUNCH_LOG")) {
    const int waves = card().blocks_per_unit(block) * card().waves_per_block(block.threads);
    const auto [slots, accesses, stalls] = kernel.program->counts();
    const u64 lanes = card().wave_size();
    std::ofstream(path, std::ios::app)
        << R"({"kernel": )" << kernel.number << R"(, "kernels": )" << kernels.size()
        << R"(, "slots": )" << slots * lanes << R"(, "accesses": )" << accesses * lanes
        << R"(, "stalls": )" << stalls * lanes << R"(, "waves": )"
        << static_cast<double>(waves) / Card::kSimdsPerUnit << "}\n";
  }
  if (const char* path = std::getenv("AMD_PROFILE")) {
    std::ofstream profile(path, std::ios::app);
    profile << kernel.name() << ": " << block.vector_registers << " vector registers, "
            << block.lds_bytes << " bytes of LDS\n";
    kernel.program->print_counts(profile);
  }
}

// HIP counts a grid's threads along each axis in 32 bits.
bool fits(dim3 grid, const Footprint& block, const KernelCode& code) {
  return grid.x > 0 && grid.y > 0 && grid.z > 0 && block.threads > 0 &&
         u64{grid.x} * block.threads >> 32 == 0 && std::max(grid.y, grid.z) <= 65535 &&
         block.threads <= code.most_threads && block.lds_bytes <= card().block_lds_kib * 1024;
}

}  // namespace
}  // namespace amd

using amd::card;

extern "C" {

void* __hipRegisterFatBinary(const void* wrapper) {
  struct Wrapper {
    uint32_t magic, version;
    const char* fat_binary;
  };
  return &amd::modules.emplace_back(static_cast<const Wrapper*>(wrapper)->fat_binary);
}

void __hipUnregisterFatBinary(void*) {}

void __hipRegisterFunction(amd::Module* module, const void* stub, char*, const char* symbol, ...) {
  amd::kernels.try_emplace(stub, module, symbol, amd::kernels.size());
}

// The stubs refer to it, but only a launch with <<< >>> calls them.
hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t*) { std::abort(); }

hipError_t hipLaunchKernel(const void* stub, dim3 grid, dim3 size, void** arguments,
                           size_t lds_bytes, hipStream_t) {
  return amd::with_kernel(stub, [&](amd::Kernel& kernel) {
    const amd::KernelCode& code = kernel.code();
    if (size.y != 1 || size.z != 1) throw amd::Fault("its blocks have several dimensions");
    const amd::Footprint block = amd::footprint(code, size.x, lds_bytes);
    if (!amd::fits(grid, block, code)) return hipErrorInvalidConfiguration;
    if (!kernel.program) kernel.program.emplace(code.listing);
    kernel.program->reset_counts();
    amd::run_grid(code, *kernel.program,
                  {{grid.x, grid.y, grid.z}, block.threads, int(lds_bytes), arguments});
    amd::record(kernel, block);
    return hipSuccess;
  });
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  const std::map<hipDeviceAttribute_t, int> values = {
      {hipDeviceAttributeWarpSize, card().wave_size()},
      {hipDeviceAttributeMultiprocessorCount, card().compute_units},
  };
  if (!values.contains(attribute)) return hipErrorNotSupported;
  *value = values.at(attribute);
  return hipSuccess;
}

const char* hipGetErrorString(hipError_t error) {
  return error == hipSuccess                     ? "no error"
         : error == hipErrorInvalidConfiguration ? "invalid configuration argument"
                                                 : "the AMD interpreter lacks this attribute";
}

}  // extern "C"
