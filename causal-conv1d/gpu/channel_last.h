// What the channel-last forward and backward share.
//
// A thread owns a few neighbouring channels and walks down a strip of rows, with its window in
// registers. With dilation it takes every dilation-th row, and other threads take those between.
// A thread's share of a strip is its walk.
#pragma once

#include <initializer_list>

#include "dispatch.h"
#include "element.h"
#include "row_stream.h"
#include "tap_masks.h"
#include "timeline.h"

#ifndef PLAIN_PATH
#define PLAIN_PATH 1
#endif

namespace causal_conv1d::gpu {

// A block is 2^group_bits groups of channels wide, and as many walks deep as fill it.
struct WalkGrid {
  Timeline timeline;
  int group_bits = 0;
  uint32_t blocks_across = 0;

  WalkGrid(int64_t groups, int widest_block)
      : group_bits(ceil_log2(groups, widest_block)),
        blocks_across(static_cast<uint32_t>(ceil_div(groups, 1 << group_bits))) {}

  CONV_INLINE int walks_per_block() const { return kThreads >> group_bits; }

  int64_t blocks_down(const Conv& conv) const {
    return ceil_div(timeline.strips(conv) * conv.filter.dilation, walks_per_block());
  }

  CONV_DEVICE uint32_t block_down() const { return blockIdx.x / blocks_across; }

  CONV_DEVICE int64_t group() const {
    return (int64_t{blockIdx.x % blocks_across} << group_bits) +
           (threadIdx.x & ((1 << group_bits) - 1));
  }

  // Calls `visit(sequence, first, rows)` for each sequence that this thread's walk crosses.
  template <typename Visit>
  CONV_DEVICE void walk(const Conv& conv, Visit visit) const {
    const int dilation = conv.filter.dilation;
    const int64_t index = int64_t{block_down()} * walks_per_block() + (threadIdx.x >> group_bits);
    const int64_t strip = dilation == 1 ? index : index / dilation;
    const int phase = static_cast<int>(index - strip * dilation);
    timeline.for_each_piece(conv, strip, [&](const Sequence& sequence, int64_t first, int64_t end) {
      const int columns = static_cast<int>(end - first) - phase;
      if (columns > 0)
        visit(sequence, first + phase, dilation == 1 ? columns : ceil_div(columns, dilation));
    });
  }
};

template <typename T>
CONV_DEVICE RowCursor<T> rows_of(const View& view, const Conv& conv, const Sequence& sequence,
                                 int64_t channel, int64_t first) {
  return {view.at<T>(sequence.row, channel, sequence.begin + first),
          view.time_stride * conv.filter.dilation};
}

template <int kChannels, typename T>
CONV_DEVICE void fill_rows(RowCursor<T> target, int rows, float value) {
  float values[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) values[c] = value;
#pragma unroll 1
  for (int row = 0; row < rows; ++row) Packed<T, kChannels>::round(values).store(target.next());
}

// Loads the filter, and the inputs before `first` from `x` or the state. The rows of `x` are asked
// for first and unpacked last, so that everything is in flight together.
template <typename T, int kTaps, int kChannels>
CONV_DEVICE void begin_walk(Window<kTaps, kChannels>& window, const Conv& conv,
                            const Sequence& sequence, int64_t channel, int64_t first) {
  const Filter& filter = conv.filter;
  Packed<T, kChannels> rows[kTaps] = {};
  const RowCursor<const T> x = rows_of<const T>(conv.x, conv, sequence, channel, first);
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    if (first >= lag * filter.dilation)
      rows[lag] = Packed<T, kChannels>::load(x.row - lag * x.step);
  }
  window.template load_filter<T>(filter, channel);
#pragma unroll
  for (int lag = kTaps - 1; lag > 0; --lag) window.push(rows[lag]);

  if (!sequence.has_state || first >= filter.history()) return;
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const int position = static_cast<int>(first) - lag * filter.dilation;
    if (position >= 0 || lag >= filter.width) continue;
#pragma unroll
    for (int c = 0; c < kChannels; ++c)
      window.inputs[lag - 1][c] = state_at(conv, sequence, channel + c, position);
  }
}

// Calls `body(type, taps, channels)` with the window that holds the filter, and the most channels
// for each thread that the views' alignment allows. More than 8 bytes of a row, or 16 weights, cost
// more in registers than they save in instructions (H100, H200).
template <typename Body>
void with_walk_shape(const Conv& conv, std::initializer_list<View> views, Body body) {
  with_type(conv.x.dtype, [&](auto type) {
    with_at_least<4, kMaxWindow>(conv.filter.width, [&](auto taps) {
      constexpr int kMost = std::min<int>(8 / sizeof(typename decltype(type)::Type), 16 / taps);
      int channels = std::min<int>(kMost, TUNE("channels", 4));
      for (const View& view : views) {
        while (conv.channels % channels != 0 || !packs_channels(view, channels)) channels /= 2;
      }
#ifdef BF16_ONLY
      with_at_least<2, kMost>(channels, [&](auto constant) { body(type, taps, constant); });
#else
      with_at_least<1, 2, kMost>(channels, [&](auto constant) { body(type, taps, constant); });
#endif
    });
  });
}

}  // namespace causal_conv1d::gpu
