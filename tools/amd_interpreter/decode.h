// From an instruction to its step. Each decoder throws Unknown for what it doesn't implement.
#pragma once

#include <ranges>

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

// The instructions that the scalar and the vector unit have in common.
void add_common(auto add) {
  add("mov_b32 accvgpr_read_b32 accvgpr_write_b32 accvgpr_mov_b32", [](u32 a) { return a; });
  add("mov_b64", [](u64 a) { return a; });
  add("bfm_b32", [](u32 width, u32 at) -> u32 { return low_bits(width % 32) << at % 32; });
  add("brev_b32 bfrev_b32", [](u32 a) { return __builtin_bitreverse32(a); });
  add("mul_i32 mul_lo_u32", [](u32 a, u32 b) { return a * b; });
  add("mul_hi_u32", [](u32 a, u32 b) -> u32 { return u64{a} * b >> 32; });
  add("mul_hi_i32", [](i32 a, i32 b) -> u32 { return i64{a} * b >> 32; });
  // The scalar unit has these from RDNA 3.5 on.
  add("add_f32", [](f32 a, f32 b) { return a + b; });
  add("sub_f32", [](f32 a, f32 b) { return a - b; });
  add("mul_f32", [](f32 a, f32 b) { return a * b; });
  add("fma_f32 fmamk_f32 fmaak_f32", [](f32 a, f32 b, f32 c) { return std::fma(a, b, c); });
  add("trunc_f32", [](f32 a) { return std::trunc(a); });
  add("cvt_f32_u32", [](u32 a) -> f32 { return a; });
  add("cvt_u32_f32", [](f32 a) { return to_unsigned(a); });
}

}  // namespace amd
