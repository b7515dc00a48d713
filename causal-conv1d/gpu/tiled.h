// What the tiled forward and backward share. They serve the filters that no register window holds:
// more than kMaxWindow taps, or dilation in channel-first.
//
// A block owns a few channels of a strip and goes through it tile by tile. It copies a tile's
// inputs and their history into shared memory as floats, where any tap is one load away. A thread
// keeps to one channel. Neighbouring threads own neighbours in memory: channels or positions.
#pragma once

#include "dispatch.h"
#include "element.h"
#include "timeline.h"

namespace causal_conv1d::gpu {

// Positions that a thread works on together, so that they share a weight's load.
constexpr int kTileBatch = 8;

struct TileGrid {
  Timeline timeline;
  bool channel_last;
  int channel_bits;
  uint32_t blocks_across;
  int columns;  // of a tile
  int pitch;    // floats for each channel. It is odd, so channels fall in different banks

  // A channel needs `fixed` floats and `per_column` for each column, and a block has `floats`.
  TileGrid(const Conv& conv, int floats, int fixed, int per_column) {
    channel_last = conv.x.channel_stride == 1;
    const int64_t length = ceil_div(conv.rows * conv.length, sequences_with_padding(conv));
    // Channel-last wants a wide tile. Channel-first wants one as long as the sequences are.
    channel_bits = ceil_log2(channel_last ? conv.channels : kThreads * kTileBatch / length, 32);
    const auto room = [&] { return ((floats >> channel_bits) - 1 - fixed) / per_column; };
    const auto pass = [&] { return kTileBatch * (kThreads >> channel_bits); };
    while (channel_bits > 0 && room() < std::max(pass(), conv.filter.history())) --channel_bits;
    columns = room() / pass() * pass();
    pitch = (fixed + per_column * columns) | 1;
    blocks_across = static_cast<uint32_t>(ceil_div(conv.channels, 1 << channel_bits));
  }

  CONV_DEVICE int lanes() const { return kThreads >> channel_bits; }
  CONV_DEVICE int lane() const {
    return channel_last ? threadIdx.x >> channel_bits : threadIdx.x & (lanes() - 1);
  }
  CONV_DEVICE int tile_channel() const {
    return channel_last ? threadIdx.x & ((1 << channel_bits) - 1)
                        : threadIdx.x >> (kThreadBits - channel_bits);
  }
  CONV_DEVICE int64_t channel() const {
    return (int64_t{blockIdx.x % blocks_across} << channel_bits) + tile_channel();
  }
  CONV_DEVICE uint32_t strip() const { return blockIdx.x / blocks_across; }

  // Calls `visit(sequence, first, count)` for each tile of the block's strip.
  template <typename Visit>
  CONV_DEVICE void for_each_tile(const Conv& conv, Visit visit) const {
    timeline.for_each_piece(conv, strip(), [&](const Sequence& sequence, int64_t first, int count) {
      for (int done = 0; done < count; done += columns)
        visit(sequence, first + done, min(count - done, columns));
    });
  }
};

// One thread's share of the work on its channel of a tile.
template <typename T>
struct TileThread {
  const Conv& conv;
  int64_t channel;
  bool has_channel;
  int lane, lanes;

  CONV_DEVICE TileThread(const Conv& conv, const TileGrid& grid)
      : conv(conv),
        channel(grid.channel()),
        has_channel(channel < conv.channels),
        lane(grid.lane()),
        lanes(grid.lanes()) {}

  // This thread's first index, in a loop that steps by a multiple of `lanes`.
  CONV_DEVICE int start() const { return has_channel ? lane : INT32_MAX; }

  // The weights, then the bias.
  CONV_DEVICE void stage_filter(float* target) const {
    const Filter& filter = conv.filter;
    for (int tap = start(); tap < filter.width; tap += lanes)
      target[tap] = load(filter.weight, 0, channel, tap);
    if (start() == 0) target[filter.width] = filter.bias ? load(filter.bias, 0, channel, 0) : 0.0f;
  }

  // Copies those of `count` positions from `first` that lie in the sequence.
  CONV_DEVICE void stage(float* target, const View& view, const Sequence& sequence, int64_t first,
                         int count) const {
    const int begin = first < 0 ? static_cast<int>(-first) : 0;
    const int end =
        static_cast<int>(sequence.length - first < count ? sequence.length - first : count);
    if (!has_channel) return;
    const T* source = view.at<T>(sequence.row, channel, sequence.begin + first + begin + lane);
    const int64_t step = lanes * view.time_stride;
    for (int i = begin + lane; i < end; i += kTileBatch * lanes) {
      Packed<T, 1> values[kTileBatch] = {};
#pragma unroll
      for (int j = 0; j < kTileBatch; ++j, source += step) {
        if (i + j * lanes < end) values[j] = Packed<T, 1>::load(source);
      }
#pragma unroll
      for (int j = 0; j < kTileBatch; ++j) {
        if (i + j * lanes < end) target[i + j * lanes] = values[j][0];
      }
    }
  }

  // The same for `x`, with the state before it.
  CONV_DEVICE void stage_inputs(float* target, const Sequence& sequence, int64_t first,
                                int count) const {
    stage(target, conv.x, sequence, first, count);
    for (int i = start(); i < count && first + i < 0; i += lanes) {
      target[i] =
          first + i < -conv.filter.history() ? 0.0f : state_at(conv, sequence, channel, first + i);
    }
  }

  // For each of `count` indices, adds `weights[tap] * values[index + tap * step]` to `initial` over
  // the taps in order, and calls `finish(index, sum)`. Where `masked`, it asks `counts(index,
  // tap)`.
  template <typename Counts, typename Finish>
  CONV_DEVICE void correlate(const float* weights, const float* values, int step, float initial,
                             int count, bool masked, Counts counts, Finish finish) const {
    const int width = conv.filter.width;
    int index = start();
    for (; !masked && index < count - (kTileBatch - 1) * lanes; index += kTileBatch * lanes) {
      float sums[kTileBatch];
#pragma unroll
      for (int j = 0; j < kTileBatch; ++j) sums[j] = initial;
#pragma unroll 4
      for (int tap = 0; tap < width; ++tap) {
#pragma unroll
        for (int j = 0; j < kTileBatch; ++j)
          sums[j] = fmaf(weights[tap], values[index + j * lanes + tap * step], sums[j]);
      }
#pragma unroll
      for (int j = 0; j < kTileBatch; ++j) finish(index + j * lanes, sums[j]);
    }
    for (; index < count; index += lanes) {
      float sum = initial;
#pragma unroll 2
      for (int tap = 0; tap < width; ++tap) {
        if (!masked || counts(index, tap))
          sum = fmaf(weights[tap], values[index + tap * step], sum);
      }
      finish(index, sum);
    }
  }
};

// Whether `seq_idx` changes or marks padding among `count` positions from `first`. The whole block
// calls it, and it is a barrier.
CONV_DEVICE bool needs_masks(const Conv& conv, const Sequence& sequence, int64_t first, int count) {
  bool differs = false;
  for (int i = threadIdx.x; conv.seq_idx && i < count && first + i < sequence.length;
       i += kThreads) {
    if (first + i >= 0) differs |= !same_id(conv, sequence.row, first, first + i);
  }
  return __syncthreads_or(differs);
}

}  // namespace causal_conv1d::gpu
