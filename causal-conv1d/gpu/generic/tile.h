// What the generic forward and backward share: a thread's work on a tile in shared memory.
#pragma once

#include "../common/element.h"
#include "../common/indexing.h"
#include "plan.h"

namespace causal_conv1d::gpu {

// Adds `factors[k * factor_step] * values[(k + j) * step]` to `sums[j]`, for k from 0 to `count`.
// The values slide through registers, so that two loads feed kSlide products.
CONV_DEVICE void slide(const float* factors, int factor_step, const float* values, int step,
                       int count, float (&sums)[kSlide]) {
  float held[kSlide];
#pragma unroll
  for (int j = 0; j < kSlide - 1; ++j, values += step) held[j] = *values;
  const auto add = [&](int turn) {
    held[(turn + kSlide - 1) % kSlide] = *values;
#pragma unroll
    for (int j = 0; j < kSlide; ++j) sums[j] = fmaf(*factors, held[(turn + j) % kSlide], sums[j]);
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

// One thread's share of the work on its channel of a tile.
template <typename T>
struct TileThread {
  const Conv& conv;
  const GenericTiling& tiling;
  float* const tile;
  const int64_t block_in_range = tiling.blocks_per_range.remainder(blockIdx.x);
  const int64_t channel = block_in_range << tiling.channel_bits | channel_in_tile();
  const bool has_channel = channel < conv.channels;
  const int lanes = tiling.lanes(), lane = threadIdx.x >> first_lane_bit() & (lanes - 1);
  float* const weights = tile + channel_in_tile() * tiling.pitch;  // and then the bias
  float* const inputs = weights + conv.filter.width + 1;

  // The lowest bit of a thread's index that tells its lane, rather than its channel.
  CONV_DEVICE int first_lane_bit() const { return tiling.channel_last ? tiling.channel_bits : 0; }

  CONV_DEVICE int channel_in_tile() const {
    return tiling.channel_last ? threadIdx.x & ((1 << tiling.channel_bits) - 1)
                               : threadIdx.x >> (kThreadBits - tiling.channel_bits);
  }

  CONV_DEVICE uint32_t range() const { return tiling.blocks_per_range.quotient(blockIdx.x); }

  // Calls `visit(sequence, first, count)` for each tile of the block's range.
  template <typename Visit>
  CONV_DEVICE void for_each_own_tile(Visit visit) const {
    for_each_tile(tiling.scheduler, conv, range(), tiling.tile_tokens, visit);
  }

  // This thread's first index, in a loop that steps by `lanes`. With no channel it is past any end.
  CONV_DEVICE int start() const { return has_channel ? lane : 1 << 24; }

  CONV_DEVICE void stage_filter() const {
    const Filter& filter = conv.filter;
    for (int tap = start(); tap < filter.width; tap += lanes)
      weights[tap] = load(filter.weight, 0, channel, tap);
    if (start() == 0) weights[filter.width] = filter.bias ? load(filter.bias, 0, channel, 0) : 0.0f;
  }

  // Copies those of `count` tokens from `first` that lie in the sequence.
  CONV_DEVICE void stage(float* target, const View& view, const Sequence& sequence, int64_t first,
                         int count) const {
    constexpr int kInFlight = kGenericLoadsInFlight;
    const int begin = first < 0 ? static_cast<int>(-first) : 0;
    const int end =
        static_cast<int>(sequence.length - first < count ? sequence.length - first : count);
    if (!has_channel) return;
    const T* source = view.at<T>(sequence.batch, channel, sequence.begin + first + begin + lane);
    const int64_t step = lanes * view.time_stride;
#pragma unroll 1
    for (int i = begin + lane; i < end; i += kInFlight * lanes) {
      Vec<T, 1> values[kInFlight] = {};
#pragma unroll
      for (int j = 0; j < kInFlight; ++j, source += step) {
        if (i + j * lanes < end) values[j] = Vec<T, 1>::load(source);
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (i + j * lanes < end) target[i + j * lanes] = values[j][0];
      }
    }
  }

  // The same for `x`, with the state before it.
  CONV_DEVICE void stage_inputs(const Sequence& sequence, int64_t first, int count) const {
    stage(inputs, conv.x, sequence, first, count);
#pragma unroll 1
    for (int i = start(); i < count && first + i < 0; i += lanes) {
      inputs[i] = input_at(conv, sequence, channel, first + i, first + i >= -conv.filter.history());
    }
  }

  // For each of `count` indices, adds `factors[k * factor_step] * values[index + k * dilation]` to
  // `initial` over the taps k, and calls `finish(index, sum)`. Where `masked`, it first asks
  // `counts(index, k)`.
  template <typename Counts, typename Finish>
  CONV_DEVICE void correlate(const float* factors, int factor_step, const float* values,
                             float initial, int count, bool masked, Counts counts,
                             Finish finish) const {
    const int width = conv.filter.width, dilation = conv.filter.dilation;
    if (masked || slide_slack(conv.filter) == 0) {
      for (int index = start(); index < count; index += lanes) {
        float sum = initial;
#pragma unroll 2
        for (int k = 0; k < width; ++k) {
          if (!masked || counts(index, k))
            sum = fmaf(factors[k * factor_step], values[index + k * dilation], sum);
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
      slide(factors, factor_step, values + index, dilation, width, sums);
#pragma unroll
      for (int j = 0; j < kSlide; ++j) {
        if (index + j * dilation < count) finish(index + j * dilation, sums[j]);
      }
    }
  }
};

// Whether `seq_idx` changes or marks padding among `count` tokens from `first`. The whole block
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
