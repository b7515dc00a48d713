// One line of llvm-objdump's listing, taken apart.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace amd {

// Scalar registers with names, by their number in the instruction encoding.
constexpr int kVcc = 106, kTtmp = 108, kNull = 125, kExec = 126;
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
  bool negate = false;

  // The bits of the register that are meant.
  int shift = 0, width = 32;
  bool keeps_rest = false;  // a destination's other bits stay, where they would become 0
  bool is_half = false;     // a float16 source of a float32 instruction

  static Operand scalar(int index) { return {.kind = Kind::kScalar, .index = index}; }
  static Operand vector(int index) { return {.kind = Kind::kVector, .index = index}; }
  bool is_register() const { return kind == Kind::kVector || kind == Kind::kScalar; }
  void select_half(bool high) { shift = high ? 16 : 0, width = 16; }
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

inline bool starts_with_any(std::string_view text, std::initializer_list<const char*> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return text.starts_with(prefix); });
}

// Such as v7 or s[4:5], given the letters.
inline std::optional<int> register_number(std::string text, std::string_view file) {
  if (!remove_prefix(text, file)) return {};
  remove_prefix(text, "[");
  if (!std::isdigit(text[0])) return {};
  return std::stoi(text);
}

inline std::optional<Operand> parse_plain(const std::string& text) {
  using Kind = Operand::Kind;
  static const std::map<std::string, Operand> named = {
      {"vcc", Operand::scalar(kVcc)},        {"vcc_lo", Operand::scalar(kVcc)},
      {"vcc_hi", Operand::scalar(kVcc + 1)}, {"exec", Operand::scalar(kExec)},
      {"exec_lo", Operand::scalar(kExec)},   {"exec_hi", Operand::scalar(kExec + 1)},
      {"null", Operand::scalar(kNull)},      {"src_shared_base", {.kind = Kind::kAperture}},
      {"off", {.kind = Kind::kOff}},
  };
  if (const auto found = named.find(text); found != named.end()) return found->second;
  if (const auto n = register_number(text, "v")) return Operand::vector(*n);
  if (const auto n = register_number(text, "s")) return Operand::scalar(*n);
  if (const auto n = register_number(text, "a")) return Operand::vector(kFirstAccumulator + *n);
  if (const auto n = register_number(text, "ttmp")) return Operand::scalar(kTtmp + *n);
  if (!std::isdigit(text[text[0] == '-'])) return {};
  if (text.contains('.')) return Operand{.kind = Kind::kFloat, .real = std::stof(text)};
  return Operand{.kind = Kind::kInteger,
                 .integer = static_cast<int64_t>(std::stoull(text, nullptr, 0))};
}

inline std::optional<Operand> parse_operand(std::string text) {
  const bool negate = !std::isdigit(text[1]) && remove_prefix(text, "-");
  const bool high = remove_suffix(text, ".h"), low = remove_suffix(text, ".l");
  std::optional<Operand> operand = parse_plain(text);
  if (!operand) return {};
  operand->negate = negate;
  if (high || low) operand->select_half(high);
  return operand;
}

class Instruction {
 public:
  std::string name;  // without the suffix of its encoding, such as _e64
  std::vector<Operand> operands;

  explicit Instruction(const std::string& text) {
    std::istringstream words(text);
    words >> name;
    for (std::string word; words >> word;) {
      remove_suffix(word, ",");
      if (const auto operand = parse_operand(word)) {
        operands.push_back(*operand);
      } else {
        const size_t colon = word.find(':');
        modifiers_[word.substr(0, colon)] = colon == word.npos ? "1" : word.substr(colon + 1);
      }
    }
    for (const char* encoding : {"_e32", "_e64", "_sdwa"}) remove_suffix(name, encoding);
  }

  // These take a modifier away, so that those which nothing understood remain.
  std::string take(const std::string& modifier) {
    const auto node = modifiers_.extract(modifier);
    return node ? node.mapped() : "";
  }

  int take_number(const std::string& modifier, int absent = 0) {
    const std::string value = take(modifier);
    return value.empty() ? absent : std::stoi(value, nullptr, 0);
  }

  // A list such as op_sel:[0,1,0], with the first in bit 0.
  int take_bits(const std::string& modifier, int absent = 0) {
    const std::string list = take(modifier);
    int bits = 0;
    for (size_t i = 0; i < list.size() / 2; ++i) bits |= (list[2 * i + 1] == '1') << i;
    return list.empty() ? absent : bits;
  }

  bool has_modifiers() const { return !modifiers_.empty(); }

 private:
  std::map<std::string, std::string> modifiers_;
};

}  // namespace amd
