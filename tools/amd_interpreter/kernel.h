// Runs a grid: one block at a time, and in it one wave at a time, as far as its next barrier. Waves
// thus drift as far apart as they may, and a missing barrier shows in one order or the other.
#pragma once

#include "card.h"
#include "code_object.h"
#include "program.h"

namespace amd {

struct Launch {
  std::array<u32, 3> grid;
  int threads;  // of a block, which has one dimension
  int dynamic_lds_bytes;
  void** arguments;
};

Footprint footprint(const KernelCode& code, int threads, int dynamic_lds_bytes);

void run_grid(const KernelCode& code, Program& program, const Launch& launch);

}  // namespace amd
