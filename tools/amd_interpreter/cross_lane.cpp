// Instructions in which a lane reads another lane's register, or depends on its own number.
#include <cstdio>

#include "decode.h"

namespace amd {
namespace {

// Each lane reads `data` from the lane `source_of(wave, lane)`. One that is off, or -1, gives 0.
Step shuffle(const Operand& target, const Operand& data, auto source_of) {
  return [=](Wave& wave) {
    const u64 exec = wave.exec();
    wave.write(target, lanes_of([&](int lane) {
                 const int source = source_of(wave, lane);
                 return source >= 0 && exec >> source & 1 ? wave.vectors[data.index][source] : 0;
               }));
  };
}

// The lane that each lane reads under a DPP modifier, or -1. A row is 16 lanes.
auto dpp_source_of(Instruction& instruction) {
  const int left = instruction.take_number("row_shl");
  const int shared = instruction.take_number("row_share", -1);
  const bool wave_left = instruction.take_number("wave_shl");
  const bool mirror = instruction.take_number("row_mirror");
  return [=](const Wave&, int lane) {
    if (mirror) return lane ^ 15;
    if (shared >= 0) return lane / 16 * 16 + shared;
    if (wave_left && lane + 1 < kMostLanes) return lane + 1;
    return left && lane % 16 + left < 16 ? lane + left : -1;
  };
}

// Any arithmetic, with its first source taken from other lanes. Only the form in which every lane
// takes part, and reads 0 where it has no source.
Step decode_dpp(Instruction& instruction) {
  if (instruction.take_number("row_mask") != 15 || instruction.take_number("bank_mask") != 15 ||
      !instruction.take_number("bound_ctrl")) {
    throw Unknown{};
  }
  const Operand moved = instruction.operands.at(1), spare = Operand::vector(Wave::kSpareRegister);
  instruction.operands[1].index = spare.index;
  const Step move = shuffle(spare, moved, dpp_source_of(instruction));
  return [move, arithmetic = decode_arithmetic(instruction)](Wave& wave) {
    move(wave);
    arithmetic(wave);
  };
}

// Each lane gives the number of another, times 4.
Step decode_permute(Instruction& instruction) {
  const auto [target, address, data] = sources_of<3>(instruction, 0);
  const int offset = instruction.take_number("offset");
  return shuffle(target, data, [=](const Wave& wave, int lane) {
    return (wave.vectors[address.index][lane] + offset) / 4 % card.wave_size;
  });
}

// Only two forms: lanes whose numbers differ in one bit trade, or a group reads one of its lanes.
Step decode_swizzle(Instruction& instruction) {
  std::string pattern = instruction.take("offset");
  if (pattern.empty()) pattern = "swizzle(BROADCAST,32,0)";  // whose bits are all 0
  int mask = 0, group = 1, source = 0;
  if (std::sscanf(pattern.c_str(), "swizzle(SWAP,%d)", &mask) != 1 &&
      std::sscanf(pattern.c_str(), "swizzle(BROADCAST,%d,%d)", &group, &source) != 2)
    throw Unknown{};
  const auto [target, data] = sources_of<2>(instruction, 0);
  return shuffle(target, data,
                 [=](const Wave&, int lane) { return (lane / group * group + source) ^ mask; });
}

// Each lane reads from the other row of its pair, where its 4 bits of two scalars say.
Step decode_cross_rows(Instruction& instruction) {
  constexpr int kOffReadsZero = 2;
  if (instruction.take_bits("op_sel") != kOffReadsZero) throw Unknown{};
  const auto [target, data, low, high] = sources_of<4>(instruction, 0);
  return shuffle(target, data, [=](const Wave& wave, int lane) {
    const u32 choices = wave.read_scalar<u32>(lane % 16 < 8 ? low : high);
    return (lane ^ 16) / 16 * 16 + (choices >> lane % 8 * 4 & 15);
  });
}

// Adds the bits of one half of a mask that belong to earlier lanes.
Step decode_mask_count(Instruction& instruction, int first_lane) {
  const auto [target, mask, addend] = sources_of<3>(instruction, 0);
  return [=](Wave& wave) {
    const Lanes<u32> masks = wave.read<u32>(mask);
    Lanes<u32> counts = wave.read<u32>(addend);
    for (int lane = 0; lane < kMostLanes; ++lane)
      counts[lane] += std::popcount(masks[lane] & low_bits(lane) >> first_lane);
    wave.write(target, counts);
  };
}

}  // namespace

Step decode_cross_lane(Instruction& instruction) {
  std::string& name = instruction.name;
  if (remove_suffix(name, "_dpp")) return remove_suffix(name, "_e64"), decode_dpp(instruction);
  if (name == "ds_bpermute_b32") return decode_permute(instruction);
  if (name == "ds_swizzle_b32") return decode_swizzle(instruction);
  if (name == "permlanex16_b32") return decode_cross_rows(instruction);
  if (name == "mbcnt_lo_u32_b32") return decode_mask_count(instruction, 0);
  if (name == "mbcnt_hi_u32_b32") return decode_mask_count(instruction, 32);
  if (name == "readfirstlane_b32") {
    const auto [target, source] = sources_of<2>(instruction, 0);
    return [=](Wave& wave) {
      const int lane = std::max(trailing_zeros(wave.exec()), 0);
      wave.write_scalar(target, wave.vectors[source.index][lane]);
    };
  }
  if (name == "readlane_b32" || name == "writelane_b32") {
    const auto [target, source, which] = sources_of<3>(instruction, 0);
    return [=, reads = name == "readlane_b32"](Wave& wave) {
      const int lane = wave.read_scalar<u32>(which) % card.wave_size;
      if (reads) wave.write_scalar(target, wave.vectors[source.index][lane]);
      if (!reads) wave.vectors[target.index][lane] = wave.read_scalar<u32>(source);
    };
  }
  return {};
}

}  // namespace amd
