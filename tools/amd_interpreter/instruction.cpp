#include "instruction.h"

#include <cctype>
#include <optional>

namespace amd {
namespace {

using Kind = Operand::Kind;

bool unwrap(std::string& text, std::string_view open, std::string_view close) {
  return text.ends_with(close) && remove_prefix(text, open) && remove_suffix(text, close);
}

// Such as v7 or s[4:5], given the letters.
std::optional<int> register_number(std::string text, std::string_view file) {
  if (!remove_prefix(text, file)) return {};
  remove_prefix(text, "[");
  if (!std::isdigit(text[0])) return {};
  return std::stoi(text);
}

std::optional<Operand> parse_plain(const std::string& text) {
  static const std::map<std::string, Operand> named = {
      {"vcc", Operand::scalar(kVcc)},        {"vcc_lo", Operand::scalar(kVcc)},
      {"vcc_hi", Operand::scalar(kVcc + 1)}, {"exec", Operand::scalar(kExec)},
      {"exec_lo", Operand::scalar(kExec)},   {"exec_hi", Operand::scalar(kExec + 1)},
      {"m0", Operand::scalar(kM0)},          {"null", Operand::scalar(kNull)},
      {"src_scc", Operand::scalar(kScc)},    {"src_shared_base", {.kind = Kind::kAperture}},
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

std::optional<Operand> parse_operand(std::string text) {
  const bool sign_extend = unwrap(text, "sext(", ")");
  const bool negate =
      unwrap(text, "neg(", ")") || (!std::isdigit(text[1]) && remove_prefix(text, "-"));
  const bool absolute = unwrap(text, "|", "|");
  const bool high = remove_suffix(text, ".h"), low = remove_suffix(text, ".l");
  std::optional<Operand> operand = parse_plain(text);
  if (!operand) return {};
  operand->sign_extend = sign_extend, operand->negate = negate, operand->absolute = absolute;
  if (high || low) operand->select_half(high);
  return operand;
}

}  // namespace

Instruction::Instruction(const std::string& text) {
  for (size_t begin = 0, end; begin < text.size(); begin = end + 1) {
    end = std::min(text.find(' ', begin), text.size());
    std::string word = text.substr(begin, end - begin);
    remove_suffix(word, ",");
    if (name.empty()) {
      name = word;
    } else if (const auto operand = parse_operand(word)) {
      operands.push_back(*operand);
    } else {
      const size_t colon = word.find(':');
      modifiers_[word.substr(0, colon)] = colon == word.npos ? "1" : word.substr(colon + 1);
    }
  }
  for (const char* encoding : {"_e32", "_e64", "_sdwa"}) remove_suffix(name, encoding);
}

std::string Instruction::take(const std::string& modifier) {
  const auto node = modifiers_.extract(modifier);
  return node ? node.mapped() : "";
}

int Instruction::take_number(const std::string& modifier, int absent) {
  const std::string value = take(modifier);
  return value.empty() ? absent : std::stoi(value, nullptr, 0);
}

int Instruction::take_bits(const std::string& modifier, int absent) {
  const std::string list = take(modifier);
  int bits = 0;
  for (size_t i = 0; i < list.size() / 2; ++i) bits |= (list[2 * i + 1] == '1') << i;
  return list.empty() ? absent : bits;
}

}  // namespace amd
