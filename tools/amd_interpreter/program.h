// A kernel's instructions, decoded, and how often each has run.
#pragma once

#include <ostream>

#include "wave.h"

namespace amd {

// Summed over waves.
struct Counts {
  u64 slots = 0;     // vector instructions, where one of the transcendental unit's counts as 4
  u64 accesses = 0;  // vector loads and stores of global memory
  u64 stalls = 0;
};

class Program {
 public:
  // Throws a fault that names every instruction in `listing` which the interpreter lacks.
  explicit Program(const std::string& listing);
  Program(const Program&) = delete;  // its steps point to it

  // Until the wave comes to a barrier or ends.
  void run(Wave& wave);

  void reset_counts();
  const Counts& counts() const { return counts_; }
  void print_counts(std::ostream& out) const;

 private:
  struct Line {
    std::string text;
    u64 address;
    Step step;
    int slots = 0;
    u64 count = 0;
  };

  Step decode(const Line& line);
  Step counted_access(Step access, bool loads);
  Step decode_control(const Instruction& instruction, u64 address) const;

  std::vector<Line> lines_;
  Counts counts_;
};

}  // namespace amd
