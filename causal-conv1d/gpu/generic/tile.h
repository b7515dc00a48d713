// What the tiled forward and backward share. They serve the filters that no register window holds.
//
// A block owns a few channels of a strip and goes through it tile by tile. It copies a tile's
// inputs and their history into shared memory as floats, where any tap is one load away. A thread
// keeps to one channel. Neighbouring threads own neighbours in memory: channels or positions.
#pragma once

#include "../common/dispatch.h"
#include "../common/element.h"
#include "../common/scheduler.h"

namespace causal_conv1d::gpu {

// Sums that a thread works on together, so that two loads feed that many products. It is odd, to
// put neighbouring threads in different banks.
constexpr int kSlide = 7;

// Adds `factors[k * factor_step] * values[(k + j) * step]` to `sums[j]`, for k from 0 to `count`.
CONV_DEVICE void slide(const float* factors, int factor_step, const float* values, int step,
                       int count, float (&sums)[kSlide]) {
  float window[kSlide];
#pragma unroll
  for (int j = 0; j < kSlide - 1; ++j, values += step) window[j] = *values;
  const auto add = [&](int turn) {
    window[(turn + kSlide - 1) % kSlide] = *values;
#pragma unroll
    for (int j = 0; j < kSlide; ++j) sums[j] = fmaf(*factors, window[(turn + j) % kSlide], sums[j]);
    values += step;
    factors += factor_step;
  };
#pragma unroll 1
  for (; count >= kSlide; count -= kSlide) {
#pragma unroll
    for (int turn = 0; turn < kSlide; ++turn) add(turn);
  }
#pragma unroll
  for (int turn = 0; turn < kSlide - 1; ++turn) {
    if (turn < count) add(turn);
  }
}

// The floats after an array that a slide may read, for sums that it drops. Beyond the dilation
// that this allows, sums go one at a time.
CONV_INLINE int slide_slack(const Filter& filter) {
  constexpr int kMostDilation = 16;
  return filter.dilation <= kMostDilation ? (kSlide - 1) * filter.dilation : 0;
}

// The floats of shared memory that a channel needs.
struct TileNeeds {
  int fixed, per_column, per_lane;
};

struct TileGrid {
  TileScheduler scheduler;
  bool channel_last;
  int channel_bits;
  FastDivmod across;
  int columns;  // of a tile
  int pitch;    // floats for each channel

  TileGrid(const Conv& conv, int floats, TileNeeds needs)
      : channel_last(conv.x.channel_stride == 1) {
    constexpr int kBanks = 32, kMostChannels = 16;
    const int64_t length = ceil_div(conv.batch_size * conv.length, sequences_with_padding(conv));
    // Channel-last wants a wide tile. Channel-first wants one as long as the sequences are.
    channel_bits =
        ceil_log2(channel_last ? conv.channels : kThreads * kSlide / length, kMostChannels);
    const auto fixed = [&] { return needs.fixed + needs.per_lane * lanes(); };
    const auto room = [&] {
      return ((floats >> channel_bits) - kBanks - fixed()) / needs.per_column;
    };
    while (channel_bits > 0 && room() < std::max(kSlide * lanes(), 2 * conv.filter.history()))
      --channel_bits;
    columns = room() / (kSlide * lanes()) * kSlide * lanes();
    // A channel starts in the bank where the threads of the one before it would go on.
    pitch = fixed() + needs.per_column * columns;
    pitch += (kSlide * (channel_last ? kBanks >> channel_bits : lanes()) - pitch) & (kBanks - 1);
    across = FastDivmod(ceil_div(conv.channels, 1 << channel_bits));
  }

  CONV_INLINE int lanes() const { return kThreads >> channel_bits; }
  CONV_DEVICE int first_lane_bit() const { return channel_last ? channel_bits : 0; }
  CONV_DEVICE int lane() const { return threadIdx.x >> first_lane_bit() & (lanes() - 1); }
  CONV_DEVICE int tile_channel() const {
    return channel_last ? threadIdx.x & ((1 << channel_bits) - 1)
                        : threadIdx.x >> (kThreadBits - channel_bits);
  }
  CONV_DEVICE int64_t channel() const {
    return int64_t{across.remainder(blockIdx.x)} << channel_bits | tile_channel();
  }
  CONV_DEVICE uint32_t strip() const { return across.quotient(blockIdx.x); }

  // Calls `visit(sequence, first, count)` for each tile of the block's strip.
  template <typename Visit>
  CONV_DEVICE void for_each_tile(const Conv& conv, Visit visit) const {
    scheduler.for_each_tile(conv, strip(), columns, visit);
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

  // This thread's first index, in a loop that steps by `lanes`. With no channel it is past any end.
  CONV_DEVICE int start() const { return has_channel ? lane : 1 << 24; }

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
    constexpr int kBatch = 8;  // loads in flight
    const int begin = first < 0 ? static_cast<int>(-first) : 0;
    const int end =
        static_cast<int>(sequence.length - first < count ? sequence.length - first : count);
    if (!has_channel) return;
    const T* source = view.at<T>(sequence.batch, channel, sequence.begin + first + begin + lane);
    const int64_t step = lanes * view.time_stride;
#pragma unroll 1
    for (int i = begin + lane; i < end; i += kBatch * lanes) {
      Vec<T, 1> values[kBatch] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j, source += step) {
        if (i + j * lanes < end) values[j] = Vec<T, 1>::load(source);
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (i + j * lanes < end) target[i + j * lanes] = values[j][0];
      }
    }
  }

  // The same for `x`, with the state before it.
  CONV_DEVICE void stage_inputs(float* target, const Sequence& sequence, int64_t first,
                                int count) const {
    stage(target, conv.x, sequence, first, count);
#pragma unroll 1
    for (int i = start(); i < count && first + i < 0; i += lanes) {
      target[i] = input_at(conv, sequence, channel, first + i, first + i >= -conv.filter.history());
    }
  }

  // For each of `count` indices, adds `weights[k * weight_step] * values[index + k * dilation]` to
  // `initial` over the taps k, and calls `finish(index, sum)`. Where `masked`, it first asks
  // `counts(index, k)`.
  template <typename Counts, typename Finish>
  CONV_DEVICE void correlate(const float* weights, int weight_step, const float* values,
                             float initial, int count, bool masked, Counts counts,
                             Finish finish) const {
    const int width = conv.filter.width, dilation = conv.filter.dilation;
    if (masked || slide_slack(conv.filter) == 0) {
      for (int index = start(); index < count; index += lanes) {
        float sum = initial;
#pragma unroll 2
        for (int k = 0; k < width; ++k) {
          if (!masked || counts(index, k))
            sum = fmaf(weights[k * weight_step], values[index + k * dilation], sum);
        }
        finish(index, sum);
      }
      return;
    }
    for (int job = start();; job += lanes) {
      const int index =
          dilation == 1 ? job * kSlide : job + job / dilation * dilation * (kSlide - 1);
      if (index >= count) break;
      float sums[kSlide];
#pragma unroll
      for (int j = 0; j < kSlide; ++j) sums[j] = initial;
      slide(weights, weight_step, values + index, dilation, width, sums);
#pragma unroll
      for (int j = 0; j < kSlide; ++j) {
        if (index + j * dilation < count) finish(index + j * dilation, sums[j]);
      }
    }
  }
};

// Whether `seq_idx` changes or marks padding among `count` positions from `first`. The whole block
// calls it, and it is a barrier.
CONV_DEVICE bool needs_masks(const Conv& conv, const Sequence& sequence, int64_t first, int count) {
  bool differs = false;
  for (int i = threadIdx.x; conv.seq_idx && i < count && first + i < sequence.length;
       i += kThreads) {
    if (first + i >= 0) differs |= !same_id(conv, sequence.batch, first, first + i);
  }
  return __syncthreads_or(differs);
}

}  // namespace causal_conv1d::gpu
