// The scalar unit's arithmetic. An instruction is a lambda whose types say how to read its
// operands: a bool source is SCC, and a bool or a flag in the result goes to SCC. Any other source
// that the listing leaves unsaid is the old value of the destination.
#include "decode.h"

namespace amd {
namespace {

template <typename Op, typename Result, typename... Sources>
Step bind(Instruction& instruction, Result (Op::*)(Sources...) const) {
  constexpr bool kCompares = std::is_same_v<Result, bool>;
  std::vector<Operand>& operands = instruction.operands;
  if ((std::is_same_v<Sources, bool> || ...)) operands.push_back(Operand::scalar(kScc));
  if (!kCompares && operands.size() == sizeof...(Sources)) operands.push_back(operands[0]);
  const auto sources = sources_of<sizeof...(Sources)>(instruction, kCompares ? 0 : 1);
  const Operand target = kCompares ? Operand::scalar(kScc) : operands[0];
  return [=](Wave& wave) {
    const auto run = [&](auto&... each) { return Op{}(wave.read_scalar<Sources>(each)...); };
    const Result result = std::apply(run, sources);
    if constexpr (kIsFlagged<Result>) {
      wave.write_scalar(target, result.value);
      wave.scalars[kScc] = result.flag;
    } else {
      wave.write_scalar(target, result);
    }
  };
}

template <typename T>
Flagged<T> nonzero(T value) {
  return {value, value != 0};
}

Flagged<i32> overflowing(i64 value) {
  return {static_cast<i32>(value), value != static_cast<i32>(value)};
}

// The offset and the width share an operand.
template <typename T>
Flagged<T> extract(T value, u32 field) {
  return nonzero(bit_field(value, field % (8 * sizeof(T)), field >> 16 & 127));
}

Decoders decoders;

template <typename Op>
void add(std::string_view names, Op) {
  decoders.add(names, [](Instruction& instruction) { return bind(instruction, &Op::operator()); });
}

// In both widths, and in the form that saves EXEC and then combines it with the source.
template <typename Op>
void add_bitwise(const std::string& name, Op) {
  add(name + "_b32", [](u32 a, u32 b) { return nonzero<u32>(Op{}(a, b)); });
  add(name + "_b64", [](u64 a, u64 b) { return nonzero<u64>(Op{}(a, b)); });
  decoders.add(name + "_saveexec_b32 " + name + "_saveexec_b64", [](Instruction& instruction) {
    const auto [source] = sources_of<1>(instruction, 1);
    return [source, saved = instruction.operands[0].index](Wave& wave) {
      const u64 exec = wave.exec();
      wave.set_mask(kExec, Op{}(wave.read_scalar<u64>(source), exec));
      wave.set_mask(saved, exec);
      wave.scalars[kScc] = wave.exec() != 0;
    };
  });
}

template <typename Holds>
void add_comparison(const std::string& name) {
  add("cmp_" + name + "_u32", [](u32 a, u32 b) { return Holds{}(a, b); });
  add("cmp_" + name + "_i32", [](i32 a, i32 b) { return Holds{}(a, b); });
  add("cmp_" + name + "_u64", [](u64 a, u64 b) { return Holds{}(a, b); });
  add("cmpk_" + name + "_u32", [](u32 a, u16 k) { return Holds{}(a, u32{k}); });
  add("cmpk_" + name + "_i32", [](i32 a, i16 k) { return Holds{}(a, i32{k}); });
}

void add_all() {
  add_common([](auto names, auto op) { add(names, op); });
  add("movk_i32 sext_i32_i16", [](i16 a) -> i32 { return a; });
  add("cselect_b32", [](u32 a, u32 b, bool scc) { return scc ? a : b; });
  add("cselect_b64", [](u64 a, u64 b, bool scc) { return scc ? a : b; });
  add("pack_ll_b32_b16", [](u32 a, u32 b) { return pack(a, b); });

  add_bitwise("and", std::bit_and<>{});
  add_bitwise("or", std::bit_or<>{});
  add_bitwise("xor", std::bit_xor<>{});
  add_bitwise("nor", [](u64 a, u64 b) { return ~(a | b); });
  for (auto name : {"andn2", "and_not1"}) add_bitwise(name, [](u64 a, u64 b) { return a & ~b; });
  for (auto name : {"orn2", "or_not1"}) add_bitwise(name, [](u64 a, u64 b) { return a | ~b; });
  add("not_b32", [](u32 a) { return nonzero(~a); });
  add("not_b64", [](u64 a) { return nonzero(~a); });
  add("lshl_b32", [](u32 a, u32 by) { return nonzero(a << by % 32); });
  add("lshr_b32", [](u32 a, u32 by) { return nonzero(a >> by % 32); });
  add("ashr_i32", [](i32 a, u32 by) { return nonzero(a >> by % 32); });
  add("lshl_b64", [](u64 a, u32 by) { return nonzero(a << by % 64); });
  add("lshr_b64", [](u64 a, u32 by) { return nonzero(a >> by % 64); });
  add("ashr_i64", [](i64 a, u32 by) { return nonzero(a >> by % 64); });
  add("bfe_u32", [](u32 a, u32 field) { return extract(a, field); });
  add("bfe_i32", [](i32 a, u32 field) { return extract(a, field); });
  add("bfe_i64", [](i64 a, u32 field) { return extract(a, field); });
  add("bitcmp0_b32", [](u32 a, u32 bit) { return (a >> bit % 32 & 1) == 0; });
  add("bitcmp1_b32", [](u32 a, u32 bit) { return (a >> bit % 32 & 1) == 1; });
  add("bitset0_b32", [](u32 bit, u32 old) { return old & ~(1u << bit % 32); });
  add("bitset1_b32", [](u32 bit, u32 old) { return old | 1u << bit % 32; });
  add("ff1_i32_b32 ctz_i32_b32", [](u32 a) { return trailing_zeros(a); });
  add("ff1_i32_b64 ctz_i32_b64", [](u64 a) { return trailing_zeros(a); });

  add("add_u32 add_co_u32", [](u32 a, u32 b) { return carrying(u64{a} + b); });
  add("sub_u32 sub_co_u32", [](u32 a, u32 b) { return carrying(u64{a} - b); });
  add("addc_u32 add_co_ci_u32", [](u32 a, u32 b, bool c) { return carrying(u64{a} + b + c); });
  add("subb_u32 sub_co_ci_u32", [](u32 a, u32 b, bool c) { return carrying(u64{a} - b - c); });
  add("add_i32 add_co_i32", [](i32 a, i32 b) { return overflowing(i64{a} + b); });
  add("sub_i32 sub_co_i32", [](i32 a, i32 b) { return overflowing(i64{a} - b); });
  add("addk_i32 addk_co_i32", [](i16 k, i32 old) { return overflowing(i64{old} + k); });
  add("add_nc_u64", [](u64 a, u64 b) { return a + b; });
  add("sub_nc_u64", [](u64 a, u64 b) { return a - b; });
  add("lshl1_add_u32", [](u32 a, u32 b) { return carrying((u64{a} << 1) + b); });
  add("lshl2_add_u32", [](u32 a, u32 b) { return carrying((u64{a} << 2) + b); });
  add("lshl3_add_u32", [](u32 a, u32 b) { return carrying((u64{a} << 3) + b); });
  add("lshl4_add_u32", [](u32 a, u32 b) { return carrying((u64{a} << 4) + b); });
  add("mul_u64", [](u64 a, u64 b) { return a * b; });
  add("mulk_i32", [](i16 k, u32 old) { return old * k; });
  add("abs_i32", [](i32 a) { return nonzero<u32>(std::abs(i64{a})); });
  add("min_i32", [](i32 a, i32 b) { return Flagged{std::min(a, b), a < b}; });
  add("min_u32", [](u32 a, u32 b) { return Flagged{std::min(a, b), a < b}; });
  add("max_i32", [](i32 a, i32 b) { return Flagged{std::max(a, b), a >= b}; });
  add("max_u32", [](u32 a, u32 b) { return Flagged{std::max(a, b), a >= b}; });

  add_comparison<std::equal_to<>>("eq");
  add_comparison<std::not_equal_to<>>("lg");
  add_comparison<std::less<>>("lt");
  add_comparison<std::less_equal<>>("le");
  add_comparison<std::greater<>>("gt");
  add_comparison<std::greater_equal<>>("ge");

  // From RDNA 3.5 on.
  add("fmac_f32", [](f32 a, f32 b, f32 old) { return std::fma(a, b, old); });
  add("cmp_o_f32", [](f32 a, f32 b) { return !std::isunordered(a, b); });
}

}  // namespace

Step decode_scalar(Instruction& instruction) {
  if (decoders.empty()) add_all();
  return decoders.decode(instruction);
}

}  // namespace amd
