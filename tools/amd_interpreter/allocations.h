// Which host memory a kernel may touch: torch's CPU tensors, and whatever else came from
// posix_memalign or mmap. The library must be preloaded, so that it sees those calls.
#pragma once

#include <cstdint>

namespace amd {

struct Allocation {
  uint64_t begin = 0, size = 0;

  bool holds(uint64_t address, uint64_t bytes) const {
    return address - begin < size && bytes <= size - (address - begin);
  }
};

// The last allocation that begins at or before `address`.
Allocation allocation_before(uint64_t address);

}  // namespace amd
