// The forms of a vector instruction: sub-dword, packed, mixed precision and dual issue. Each is
// rewritten as one or two plain instructions.
#include <utility>

#include "decode.h"

namespace amd {
namespace {

using Kind = Operand::Kind;

Instruction move(const Operand& target, const Operand& source) {
  Instruction move("mov_b32");
  move.operands = {target, source};
  return move;
}

// The destination is a source too, and must stay one if the result is sent elsewhere.
void spell_out_accumulator(Instruction& instruction) {
  if (instruction.name != "fmac_f32" && instruction.name != "mac_f32") return;
  instruction.name = instruction.name == "fmac_f32" ? "fma_f32" : "mad_f32";
  instruction.operands.push_back(instruction.operands.at(0));
}

// Neither sees the other's result.
Step at_once(Instruction first, Instruction second) {
  spell_out_accumulator(first);
  const Operand spare = Operand::vector(Wave::kSpareRegister);
  Instruction finish = move(std::exchange(first.operands.at(0), spare), spare);
  const Step steps[] = {decode_vector(first), decode_vector(second), decode_vector(finish)};
  if (first.has_modifiers() || second.has_modifiers()) throw Unknown{};
  return [steps](Wave& wave) {
    for (const Step& step : steps) step(wave);
  };
}

// SDWA's BYTE_0 to BYTE_3, WORD_0, WORD_1 or DWORD.
void select_field(Operand& operand, const std::string& field) {
  if (field.empty() || field == "DWORD") return;
  operand.width = field.starts_with("WORD") ? 16 : 8;
  operand.shift = (field.back() - '0') * operand.width;
}

void apply_sdwa(Instruction& instruction) {
  std::vector<Operand>& operands = instruction.operands;
  const size_t first_source = instruction.name.contains("_co_") ? 2 : 1;
  for (size_t i = 0; i < 2 && first_source + i < operands.size(); ++i)
    select_field(operands[first_source + i], instruction.take(i ? "src1_sel" : "src0_sel"));
  select_field(operands.at(0), instruction.take("dst_sel"));
  const std::string unused = instruction.take("dst_unused");
  if (!unused.empty() && unused != "UNUSED_PAD") throw Unknown{};
}

// One of a pair of registers, or one half of a constant.
Operand half_of(Operand operand, bool high) {
  if (!high) return operand;
  if (!operand.is_register()) return {.kind = Kind::kInteger, .integer = -(operand.integer < 0)};
  ++operand.index;
  return operand;
}

Step decode_packed(Instruction& instruction) {
  if (!instruction.name.ends_with("32")) throw Unknown{};
  const std::vector<Operand>& operands = instruction.operands;
  const int selects[] = {instruction.take_bits("op_sel"), instruction.take_bits("op_sel_hi", 7)};
  const int negates[] = {instruction.take_bits("neg_lo"), instruction.take_bits("neg_hi")};
  const auto half = [&](int high) {
    const Operand target = half_of(operands.at(0), high);
    // A move takes each half from a source of its own.
    if (instruction.name == "mov_b32")
      return move(target, half_of(operands.at(1 + high), selects[0] >> high & 1));
    Instruction plain(instruction.name);
    plain.operands = {target};
    for (size_t i = 0; i + 1 < operands.size(); ++i) {
      plain.operands.push_back(half_of(operands[i + 1], selects[high] >> i & 1));
      plain.operands.back().negate = negates[high] >> i & 1;
    }
    return plain;
  };
  return at_once(half(0), half(1));
}

// A float32 fma, of which each source may be a float16.
Step decode_mixed(Instruction& instruction) {
  const int high = instruction.take_bits("op_sel"), halves = instruction.take_bits("op_sel_hi");
  for (int i = 0; i < 3; ++i) {
    Operand& source = instruction.operands.at(i + 1);
    source.is_half = halves >> i & 1;
    if (source.is_half) source.select_half(high >> i & 1);
  }
  instruction.name = "fma_f32";
  return decode_arithmetic(instruction);
}

}  // namespace

Step decode_dual(Instruction first, Instruction second) {
  if (!remove_prefix(first.name, "v_dual_") || !remove_prefix(second.name, "v_dual_"))
    throw Unknown{};
  return at_once(first, second);
}

Step decode_vector(Instruction& instruction) {
  std::string& name = instruction.name;
  std::vector<Operand>& operands = instruction.operands;
  if (remove_prefix(name, "pk_")) return decode_packed(instruction);
  if (name == "fma_mix_f32") return decode_mixed(instruction);
  if (name == "swap_b32" || name == "swap_b16") {
    for (Operand& operand : operands) operand.keeps_rest = true;
    return at_once(move(operands.at(0), operands.at(1)), move(operands[1], operands[0]));
  }
  if (Step step = decode_cross_lane(instruction)) return step;
  // On RDNA, this comparison writes EXEC alone.
  if (!card.is_cdna() && remove_prefix(name, "cmpx_")) {
    name = "cmp_" + name;
    operands.insert(operands.begin(), Operand::scalar(kExec));
  }
  if (instruction.take_number("clamp")) name += "_clamp";
  if (operands.empty()) throw Unknown{};
  spell_out_accumulator(instruction);
  apply_sdwa(instruction);
  return decode_arithmetic(instruction);
}

}  // namespace amd
