// One line of llvm-objdump's listing, taken apart.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace amd {

// Scalar registers with names, by their number in the instruction encoding.
constexpr int kVcc = 106, kTtmp = 108, kM0 = 124, kNull = 125, kExec = 126;
constexpr int kScc = 128;  // a flag, kept after them
// Accumulation registers are kept after the vector registers.
constexpr int kFirstAccumulator = 256;
// Flat addresses from here on are in LDS. No host address is this high.
constexpr uint64_t kLdsAperture = uint64_t{0x71} << 56;

struct Operand {
  enum class Kind { kVector, kScalar, kInteger, kFloat, kAperture, kOff };

  Kind kind = Kind::kOff;
  int index = 0;  // of the first register
  int64_t integer = 0;
  float real = 0;
  bool negate = false, absolute = false;

  // The bits of the register that are meant.
  int shift = 0, width = 32;
  bool sign_extend = false;  // a source's, to 32 bits
  bool keeps_rest = false;   // a destination's other bits stay, where they would become 0
  bool is_half = false;      // a float16 source of a float32 instruction

  static Operand scalar(int index) { return {.kind = Kind::kScalar, .index = index}; }
  static Operand vector(int index) { return {.kind = Kind::kVector, .index = index}; }
  bool is_register() const { return kind == Kind::kVector || kind == Kind::kScalar; }
  void select_half(bool high) { shift = high ? 16 : 0, width = 16; }
};

class Instruction {
 public:
  explicit Instruction(const std::string& text);

  std::string name;  // without the suffix of its encoding, such as _e64
  std::vector<Operand> operands;

  // These take a modifier away, so that those which nothing understood remain.
  std::string take(const std::string& modifier);
  int take_number(const std::string& modifier, int absent = 0);
  // A list such as op_sel:[0,1,0], with the first in bit 0.
  int take_bits(const std::string& modifier, int absent = 0);
  bool has_modifiers() const { return !modifiers_.empty(); }

 private:
  std::map<std::string, std::string> modifiers_;
};

inline bool remove_prefix(std::string& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.erase(0, prefix.size());
  return true;
}

inline bool remove_suffix(std::string& text, std::string_view suffix) {
  if (!text.ends_with(suffix)) return false;
  text.resize(text.size() - suffix.size());
  return true;
}

}  // namespace amd
