// Finds a thread's share of the work in the grids of tiling.h.
#pragma once

#include "tiling.h"
#include "vendor.h"

namespace causal_conv1d::gpu {

struct ItemCell {
  int64_t group, item, band;
};

// In the last block, the item may be past the last.
CONV_DEVICE ItemCell cell_in(const ItemGrid& grid, uint32_t block) {
  const int bits = grid.width_bits;
  const int64_t index = int64_t{block} << bits | (threadIdx.x & ((1 << bits) - 1));
  const int64_t band = index < INT32_MAX ? grid.by_groups.quotient(static_cast<uint32_t>(index))
                                         : index / grid.groups;
  return {index - band * grid.groups, band << (kThreadBits - bits) | threadIdx.x >> bits, band};
}

CONV_DEVICE uint32_t band_in(const ChannelGrid& grid) {
  return grid.blocks_per_band.quotient(blockIdx.x);
}

CONV_DEVICE int lane_in(const ChannelGrid& grid) {
  return threadIdx.x & ((1 << grid.lane_bits) - 1);
}

// In a band's last block, it may be past the last.
CONV_DEVICE int64_t channel_in(const ChannelGrid& grid) {
  return int64_t{grid.blocks_per_band.remainder(blockIdx.x)} << (kThreadBits - grid.lane_bits) |
         threadIdx.x >> grid.lane_bits;
}

// Calls `visit(sequence, first, count)` with the positions of each sequence that lie in a range.
// With kEmptyToo, that includes each empty sequence that begins there.
template <bool kEmptyToo = false, typename Visit>
CONV_DEVICE void for_each_segment(const TileScheduler& scheduler, const Conv& conv, uint32_t range,
                                  Visit visit) {
  const int &lead = scheduler.lead, &gap = scheduler.gap;
  const int64_t low = int64_t{range} * scheduler.range_size;
  const int64_t sequences = sequences_with_padding(conv);
  int64_t index, first;  // `first` counts from the start of sequence `index`
  if (conv.cu_seqlens) {
    const auto start = [&](int64_t i) { return varlen_begin(conv, i) + i * gap; };
    index = last_start_up_to(low, sequences, start);
    first = low - start(index) - lead;
  } else {
    index = low / (conv.length + gap);
    first = low - index * (conv.length + gap) - lead;
  }
  // Offsets that are out of order leave `first` anywhere.
  if (first < -lead) first = -lead;
  for (int left = scheduler.range_size; index < sequences; ++index, first = -lead) {
    const Sequence sequence = sequence_at(conv, index);
    const int64_t rest = sequence.length - first;
    // Where the range starts inside a gap, `count` is minus the part of it before the range.
    const int count = rest < left ? static_cast<int>(rest > -gap ? rest : -gap) : left;
    if (count > 0 || (kEmptyToo && first == 0)) visit(sequence, first, count);
    left -= count + gap - lead;
    if (left <= 0) break;
  }
}

// The same, with at most `tile_tokens` positions at a time. The reference saves a register.
template <typename Visit>
CONV_DEVICE void for_each_tile(const TileScheduler& scheduler, const Conv& conv, uint32_t range,
                               const int& tile_tokens, Visit visit) {
  for_each_segment(scheduler, conv, range, [&](const Sequence& sequence, int64_t first, int count) {
    for (int done = 0; done < count; done += tile_tokens)
      visit(sequence, first + done, min(count - done, tile_tokens));
  });
}

}  // namespace causal_conv1d::gpu
