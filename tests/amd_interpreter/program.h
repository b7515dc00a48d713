// A kernel's instructions, decoded, and how often each has run.
#pragma once

#include <ostream>

#include "wave.h"

namespace amd {

class Program {
 public:
  // Throws a fault that names every instruction in `listing` which the interpreter lacks.
  explicit Program(const std::string& listing);

  // Until the wave comes to a barrier or ends.
  void run(Wave& wave);

  void reset_counts();
  // Vector instructions that waves have issued. One of the transcendental unit's counts as 4.
  u64 slots() const;
  // Their vector loads and stores of global memory.
  u64 accesses() const;
  void print_counts(std::ostream& out) const;

 private:
  struct Line {
    std::string text;
    u64 address;
    Step step;
    u64 count = 0;
  };

  Step decode(const Line& line) const;
  Step decode_control(const Instruction& instruction, u64 address) const;

  std::vector<Line> lines_;
};

}  // namespace amd
