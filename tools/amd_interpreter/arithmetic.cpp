// The vector unit's arithmetic. An instruction is a lambda for one lane, whose types say how to
// read its operands: a bool is a bit of a lane mask, and so is the flag in a result.
#include "decode.h"

namespace amd {
namespace {

template <typename Op, typename Result, typename... Sources>
Step bind(Instruction& instruction, Op op, Result (Op::*)(Sources...) const) {
  constexpr size_t kSources = sizeof...(Sources), kResults = kIsFlagged<Result> ? 2 : 1;
  std::vector<Operand>& operands = instruction.operands;
  // The halves of a dual instruction leave VCC unsaid.
  if ((std::is_same_v<Sources, bool> || ...) && operands.size() < kResults + kSources)
    operands.push_back(Operand::scalar(kVcc));
  auto sources = sources_of<kSources>(instruction, kResults);
  const int high_halves = instruction.take_bits("op_sel");
  for (size_t i = 0; i < kSources; ++i) {
    if (high_halves >> i & 1 && sources[i].width == 32) sources[i].select_half(true);
  }
  if (sizeof(Result) == 2) {  // It takes half of its register, and CDNA clears the other half.
    if (operands[0].width == 32) operands[0].select_half(high_halves >> kSources & 1);
    operands[0].keeps_rest = !card.is_cdna();
  }

  return [op, sources, target = operands[0], flag_target = operands[1]](Wave& wave) {
    const auto compute = [&](const Lanes<Sources>&... inputs) {
      return lanes_of([&](int lane) { return op(inputs[lane]...); });
    };
    const auto run = [&](auto&... each) { return compute(wave.read<Sources>(each)...); };
    const Lanes<Result> results = std::apply(run, sources);
    if constexpr (kIsFlagged<Result>) {
      wave.write(target, lanes_of([&](int lane) { return results[lane].value; }));
      wave.write(flag_target, lanes_of([&](int lane) { return results[lane].flag; }));
    } else {
      wave.write(target, results);
    }
  };
}

// Each byte of `selectors` picks a byte of high:low, the sign of one of its halves, 0 or 255.
u32 permute(u32 high, u32 low, u32 selectors) {
  const u64 bytes = u64{high} << 32 | low;
  u32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const u32 selector = selectors >> shift & 255;
    const u32 byte = selector < 8    ? bytes >> 8 * selector & 255
                     : selector < 12 ? (bytes >> (16 * (selector - 8) + 15) & 1) * 255
                                     : (selector > 12) * 255;
    result |= byte << shift;
  }
  return result;
}

u64 product_u24(u32 a, u32 b) { return (a & low_bits(24)) * (b & low_bits(24)); }
i64 product_i24(u32 a, u32 b) { return sign_extended(a, 24) * sign_extended(b, 24); }

Decoders decoders;

template <typename Op>
void add(std::string_view names, Op op) {
  decoders.add(names,
               [op](Instruction& instruction) { return bind(instruction, op, &Op::operator()); });
}

Step decode_truth_table(Instruction& instruction) {
  const auto op = [table = instruction.take_number("bitop3")](u32 a, u32 b, u32 c) {
    u32 result = 0;
    for (int row = 0; row < 8; ++row) {
      if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    }
    return result;
  };
  return bind(instruction, op, &decltype(op)::operator());
}

template <typename T>
void add_extremes_of(const std::string& type) {
  add("min_" + type, [](T a, T b) { return std::min(a, b); });
  add("max_" + type, [](T a, T b) { return std::max(a, b); });
  add("min3_" + type, [](T a, T b, T c) { return std::min(std::min(a, b), c); });
  add("max3_" + type, [](T a, T b, T c) { return std::max(std::max(a, b), c); });
  add("minmax_" + type, [](T a, T b, T c) { return std::max(std::min(a, b), c); });
  add("maxmin_" + type, [](T a, T b, T c) { return std::min(std::max(a, b), c); });
  add("med3_" + type, [](T a, T b, T c) { return std::clamp(c, std::min(a, b), std::max(a, b)); });
}

template <typename Holds>
void add_float_comparison(const std::string& name, const std::string& opposite, Holds) {
  add("cmp_" + name + "_f32", [](f32 a, f32 b) { return Holds{}(a, b); });
  add("cmp_" + opposite + "_f32", [](f32 a, f32 b) { return !Holds{}(a, b); });
}

template <typename Holds>
void add_comparison(const std::string& name, Holds holds) {
  add("cmp_" + name + "_u16", [](u16 a, u16 b) { return Holds{}(a, b); });
  add("cmp_" + name + "_i16", [](i16 a, i16 b) { return Holds{}(a, b); });
  add("cmp_" + name + "_u32", [](u32 a, u32 b) { return Holds{}(a, b); });
  add("cmp_" + name + "_i32", [](i32 a, i32 b) { return Holds{}(a, b); });
  add("cmp_" + name + "_u64", [](u64 a, u64 b) { return Holds{}(a, b); });
  add("cmp_" + name + "_i64", [](i64 a, i64 b) { return Holds{}(a, b); });
  if (name != "ne") add_float_comparison(name, "n" + name, holds);
}

void add_all() {
  add_common([](auto names, auto op) { add(names, op); });
  add("mov_b16", [](u16 a) { return a; });
  add("cndmask_b32", [](u32 a, u32 b, bool second) { return second ? b : a; });
  add("cndmask_b16", [](u16 a, u16 b, bool second) { return second ? b : a; });
  add("not_b32", [](u32 a) { return ~a; });
  add("and_b32", [](u32 a, u32 b) { return a & b; });
  add("and_b16", [](u16 a, u16 b) -> u16 { return a & b; });
  add("or_b32", [](u32 a, u32 b) { return a | b; });
  add("or_b16", [](u16 a, u16 b) -> u16 { return a | b; });
  add("xor_b32", [](u32 a, u32 b) { return a ^ b; });
  add("or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  add("and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  add("bfi_b32", [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  decoders.add("bitop3_b32", decode_truth_table);
  add("perm_b32", [](u32 high, u32 low, u32 selectors) { return permute(high, low, selectors); });
  add("bcnt_u32_b32", [](u32 a, u32 b) { return std::popcount(a) + b; });

  add("lshlrev_b16", [](u16 by, u16 a) -> u16 { return a << by % 16; });
  add("lshlrev_b32", [](u32 by, u32 a) { return a << by % 32; });
  add("lshrrev_b32", [](u32 by, u32 a) { return a >> by % 32; });
  add("ashrrev_i32", [](u32 by, i32 a) { return a >> by % 32; });
  add("lshlrev_b64", [](u32 by, u64 a) { return a << by % 64; });
  add("lshrrev_b64", [](u32 by, u64 a) { return a >> by % 64; });
  add("ashrrev_i64", [](u32 by, i64 a) { return a >> by % 64; });
  add("lshl_or_b32", [](u32 a, u32 by, u32 b) { return a << by % 32 | b; });
  add("lshl_add_u32", [](u32 a, u32 by, u32 b) { return (a << by % 32) + b; });
  add("lshl_add_u64", [](u64 a, u32 by, u64 b) { return (a << by % 8) + b; });
  add("add_lshl_u32", [](u32 a, u32 b, u32 by) { return (a + b) << by % 32; });
  add("alignbit_b32", [](u32 a, u32 b, u32 by) -> u32 { return (u64{a} << 32 | b) >> by % 32; });
  add("bfe_u32", [](u32 a, u32 at, u32 width) { return bit_field(a, at % 32, width % 32); });
  add("bfe_i32", [](i32 a, u32 at, u32 width) { return bit_field(a, at % 32, width % 32); });

  add("add_u32 add_nc_u32", [](u32 a, u32 b) { return a + b; });
  add("sub_u32 sub_nc_u32", [](u32 a, u32 b) { return a - b; });
  add("subrev_u32 subrev_nc_u32", [](u32 a, u32 b) { return b - a; });
  add("sub_u32_clamp sub_nc_u32_clamp", [](u32 a, u32 b) { return a - std::min(b, a); });
  add("add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  add("xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  add("add_co_u32", [](u32 a, u32 b) { return carrying(u64{a} + b); });
  add("sub_co_u32", [](u32 a, u32 b) { return carrying(u64{a} - b); });
  add("subrev_co_u32", [](u32 a, u32 b) { return carrying(u64{b} - a); });
  add("addc_co_u32 add_co_ci_u32", [](u32 a, u32 b, bool c) { return carrying(u64{a} + b + c); });
  add("subb_co_u32 sub_co_ci_u32", [](u32 a, u32 b, bool c) { return carrying(u64{a} - b - c); });
  add("subbrev_co_u32 subrev_co_ci_u32",
      [](u32 a, u32 b, bool c) { return carrying(u64{b} - a - c); });

  add("mul_u32_u24", [](u32 a, u32 b) -> u32 { return product_u24(a, b); });
  add("mul_i32_i24", [](u32 a, u32 b) -> u32 { return product_i24(a, b); });
  add("mad_u32_u24", [](u32 a, u32 b, u32 c) -> u32 { return product_u24(a, b) + c; });
  add("mad_i32_i24", [](u32 a, u32 b, u32 c) -> u32 { return product_i24(a, b) + c; });
  // The flag is bit 64 of the sum.
  add("mad_u64_u32 mad_co_u64_u32", [](u32 a, u32 b, u64 c) {
    const u64 sum = u64{a} * b + c;
    return Flagged{sum, sum < c};
  });
  add("mad_i64_i32 mad_co_i64_i32", [](i32 a, i32 b, i64 c) {
    const __int128 sum = __int128{i64{a} * b} + c;
    return Flagged{static_cast<i64>(sum), sum < 0};
  });

  add_extremes_of<i32>("i32");
  add_extremes_of<u32>("u32");

  add("subrev_f32", [](f32 a, f32 b) { return b - a; });
  add("mad_f32 madmk_f32",
      [](f32 a, f32 b, f32 c) { return flushed(flushed(flushed(a) * flushed(b)) + flushed(c)); });
  // The hardware's are within an ulp of these. The "s_" forms write a scalar register.
  add("exp_f32 s_exp_f32", [](f32 a) { return flushed(std::exp2(a)); });
  add("rcp_f32 rcp_iflag_f32 s_rcp_f32", [](f32 a) { return flushed(1 / flushed(a)); });
  add("rsq_f32 s_rsq_f32", [](f32 a) { return 1 / std::sqrt(flushed(a)); });

  add("cvt_f32_f16", [](f16 a) -> f32 { return a; });
  add("cvt_f16_f32", [](f32 a) -> f16 { return a; });
  add("cvt_pk_bf16_f32", [](f32 a, f32 b) { return pack(to_bfloat16(a), to_bfloat16(b)); });

  add_comparison("eq", std::equal_to<>{});
  add_comparison("ne", std::not_equal_to<>{});
  add_comparison("lt", std::less<>{});
  add_comparison("le", std::less_equal<>{});
  add_comparison("gt", std::greater<>{});
  add_comparison("ge", std::greater_equal<>{});
  add_float_comparison("lg", "nlg", [](f32 a, f32 b) { return std::islessgreater(a, b); });
  add_float_comparison("u", "o", [](f32 a, f32 b) { return std::isunordered(a, b); });
  add("cmp_o_f16", [](f16 a, f16 b) { return !std::isunordered(f32{a}, f32{b}); });
}

}  // namespace

Step decode_arithmetic(Instruction& instruction) {
  if (decoders.empty()) add_all();
  return decoders.decode(instruction);
}

}  // namespace amd
