// The card's code object in one source file's fat binary, read with LLVM's own tools.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace amd {

// What the hardware reads to start a wave: "Kernel Descriptor" in LLVM's AMDGPU guide.
struct Descriptor {
  uint32_t lds_bytes, scratch_bytes, argument_bytes;
  uint32_t unused[9];
  uint32_t vector_granules : 6, : 26;  // less one
  uint32_t : 1, user_registers : 5, : 1, block_id_axes : 3, : 22;
  uint32_t inputs : 7, : 3, is_wave32 : 1, : 21;  // an input is a value in the user registers
  uint32_t reserved;
};
static_assert(sizeof(Descriptor) == 64);

struct Argument {
  int offset = 0, size = 0;
  std::string kind;  // "hidden_..." for those that the runtime adds
};

struct KernelCode {
  Descriptor descriptor;
  std::vector<Argument> arguments;
  int scalar_registers = 0, most_threads = 0;
  std::string listing;
};

// By mangled name. AMD_LLVM names the folder of the tools.
std::map<std::string, KernelCode> read_kernels(const char* fat_binary);

}  // namespace amd
