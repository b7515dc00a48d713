// From an instruction to its step. Each decoder throws Unknown for what it doesn't implement.
#pragma once

#include <ranges>
#include <sstream>

#include "wave.h"

namespace amd {

struct Unknown {};

// A kernel has broken a rule, or needs something that the interpreter lacks.
struct Fault : std::runtime_error {
  template <typename... Parts>
  explicit Fault(const Parts&... parts)
      : runtime_error((std::ostringstream() << ... << parts).str()) {}
};

// The names have lost their "s_" or "v_".
Step decode_scalar(Instruction& instruction);
Step decode_vector(Instruction& instruction);

// RDNA issues these two at once.
Step decode_dual(Instruction first, Instruction second);

// The two kinds of vector instruction: each lane on its own, and lanes that read other lanes.
Step decode_arithmetic(Instruction& instruction);
Step decode_cross_lane(Instruction& instruction);  // empty for any other instruction

Step decode_memory(Instruction& instruction);

// Decoders by name. One may have several names, since RDNA 3 and 4 renamed many instructions.
struct Decoders : std::map<std::string, std::function<Step(Instruction&)>> {
  void add(std::string_view names, const mapped_type& decoder) {
    for (const auto name : std::views::split(names, ' ')) emplace(std::string_view(name), decoder);
  }

  Step decode(Instruction& instruction) const {
    if (!contains(instruction.name)) throw Unknown{};
    return at(instruction.name)(instruction);
  }
};

// The last `kCount` operands, where `results` precede them.
template <size_t kCount>
std::array<Operand, kCount> sources_of(const Instruction& instruction, size_t results) {
  if (instruction.operands.size() != results + kCount) throw Unknown{};
  std::array<Operand, kCount> sources;
  std::copy_n(instruction.operands.begin() + results, kCount, sources.begin());
  return sources;
}

// Calls `body<0, 1, ...>()`, with an index for each of `Sources`.
template <typename... Sources, typename Body>
auto with_indices(Body body) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return body.template operator()<kIndex...>();
  }(std::index_sequence_for<Sources...>{});
}

}  // namespace amd
