// Ways to share work among blocks and threads. The plan fills these in, and with indexing.h a
// thread finds its own share.
#pragma once

#include <algorithm>
#include <type_traits>

#include "../../sequence.h"
#include "../call.h"
#include "../tuning.h"

namespace causal_conv1d::gpu {

template <typename Integer>
CONV_INLINE constexpr Integer ceil_div(Integer value, std::common_type_t<Integer> divisor) {
  return (value + divisor - 1) / divisor;
}

// The exponent of the least power of two that reaches `value`, or that reaches `limit`.
inline int ceil_log2(int64_t value, int limit) {
  int exponent = 0;
  while ((1 << exponent) < std::min<int64_t>(value, limit)) ++exponent;
  return exponent;
}

// Divides a number below 2^31 with a multiply and a shift.
struct FastDivmod {
  uint32_t value = 1, magic = 1u << 31;
  int shift = 31;

  FastDivmod() = default;
  explicit FastDivmod(int64_t divisor) : value(static_cast<uint32_t>(divisor)) {
    while (int64_t{1} << (shift - 31) < value) ++shift;
    magic = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift, value));
  }

  CONV_INLINE uint32_t quotient(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * magic >> shift);
  }
  CONV_INLINE uint32_t remainder(uint32_t number) const {
    return number - quotient(number) * value;
  }
};

// For kernels whose neighbouring threads own neighbouring channels. The work is a table of items,
// such as tiles or sequences, by groups of channels, with a thread for each cell. A block is
// 2^width_bits groups wide and as many items deep as fill it. A band is the items of one such
// depth. A block that passes the last group wraps around to the next band, so no thread is idle.
struct ItemGrid {
  int64_t groups = 1;
  int width_bits = 0;
  FastDivmod by_groups;

  ItemGrid() = default;
  ItemGrid(int64_t groups, int max_width)
      : groups(groups),
        width_bits(ceil_log2(groups, max_width)),
        by_groups(std::min<int64_t>(groups, INT32_MAX)) {}

  int64_t bands(int64_t items) const { return ceil_div(items, kThreads >> width_bits); }
  int64_t blocks(int64_t items) const { return ceil_div(bands(items) * groups, 1 << width_bits); }
};

// For kernels whose neighbouring threads own neighbouring tokens. A block has a few channels with
// 2^lane_bits threads for each, and one band of their tokens.
struct ChannelGrid {
  int lane_bits = 0;
  FastDivmod blocks_per_band;

  ChannelGrid() = default;
  ChannelGrid(const Conv& conv, int lane_bits)
      : lane_bits(lane_bits), blocks_per_band(ceil_div(conv.channels, kThreads >> lane_bits)) {}

  int64_t blocks(int64_t bands) const { return bands * blocks_per_band.value; }
};

// Lays all sequences end to end on one axis, and cuts that into equal ranges. So the work is even
// whatever the sequences' lengths, and the host never reads `cu_seqlens`.
struct TileScheduler {
  int lead = 0;  // positions before each sequence that are work too: those of its initial state
  // Positions added to each sequence: its lead, and dummy ones. Those charge a range for the cost
  // of beginning a sequence, or make the next sequence start a new range.
  int gap = 0;
  int range_size = 0;

  int64_t positions(const Conv& conv) const {
    return token_count(conv) + sequences_with_padding(conv) * gap;
  }
  int64_t ranges(const Conv& conv) const { return ceil_div(positions(conv), range_size); }
};

}  // namespace causal_conv1d::gpu
