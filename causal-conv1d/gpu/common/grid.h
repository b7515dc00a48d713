// Ways to lay threads over channels, and the integer arithmetic that they need.
#pragma once

#include <algorithm>

#include "../../problem.h"
#include "vendor.h"

namespace causal_conv1d::gpu {

// Threads in every block: whole waves on any card.
constexpr int kThreadBits = 7;
constexpr int kThreads = 1 << kThreadBits;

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
  uint32_t value, magic;
  int shift;

  explicit FastDivmod(int64_t divisor = 1) : value(static_cast<uint32_t>(divisor)), shift(31) {
    while (int64_t{1} << (shift - 31) < value) ++shift;
    magic = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift, value));
  }

  CONV_DEVICE uint32_t quotient(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * magic >> shift);
  }
  CONV_DEVICE uint32_t remainder(uint32_t number) const {
    return number - quotient(number) * value;
  }
};

CONV_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// A thread's channel, and the item that it has of that channel.
struct ItemPlace {
  int64_t channel, item;
  int64_t split;  // items that share blocks
};

// Neighbouring threads own neighbouring channels, or groups of channels, of one item. A block is
// 2^bits threads wide, and as many items deep as fill it. Where a split's channels end it goes on
// with the next split's, so no thread is idle.
struct ItemGrid {
  int64_t channels;
  int bits;
  FastDivmod by_channels;

  ItemGrid(int64_t channels, int widest_block)
      : channels(channels),
        bits(ceil_log2(channels, widest_block)),
        by_channels(std::min<int64_t>(channels, INT32_MAX)) {}

  int64_t splits(int64_t items) const { return ceil_div(items, kThreads >> bits); }
  int64_t blocks(int64_t items) const { return ceil_div(splits(items) * channels, 1 << bits); }

  // In the last block, the item may be past the last.
  CONV_DEVICE ItemPlace place(uint32_t block) const {
    const int64_t index = int64_t{block} << bits | (threadIdx.x & ((1 << bits) - 1));
    const int64_t split =
        index < INT32_MAX ? by_channels.quotient(static_cast<uint32_t>(index)) : index / channels;
    return {index - split * channels, split << (kThreadBits - bits) | threadIdx.x >> bits, split};
  }
};

// A block has one part of a few channels, and 2^lane_bits neighbouring threads for each of them.
struct ChannelBlocks {
  int lane_bits = 0;
  FastDivmod across;

  ChannelBlocks() = default;
  ChannelBlocks(const Conv& conv, int lane_bits)
      : lane_bits(lane_bits), across(ceil_div(conv.channels, kThreads >> lane_bits)) {}

  CONV_DEVICE uint32_t part() const { return across.quotient(blockIdx.x); }
  CONV_DEVICE int lane() const { return threadIdx.x & ((1 << lane_bits) - 1); }
  CONV_DEVICE int64_t channel() const {
    return int64_t{across.remainder(blockIdx.x)} << (kThreadBits - lane_bits) |
           threadIdx.x >> lane_bits;
  }
};

}  // namespace causal_conv1d::gpu
