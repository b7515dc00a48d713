// Adds up the gradients of the weights and the bias without atomics. Every sum has a fixed order,
// so the result is the same in every run.
#pragma once

#include "launch.h"
#include "taps.h"

namespace causal_conv1d::gpu {

// Replaces each value with its sum over the threads whose indices differ only in bits
// [low_bit, high_bit). The whole block calls it.
template <int kRows, int kColumns>
CONV_DEVICE void sum_over_threads(float (&values)[kRows][kColumns], int low_bit, int high_bit) {
  __shared__ float exchange[kRows][kThreads];
#pragma unroll 1
  for (int bit = low_bit; bit < high_bit; ++bit) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) exchange[row][threadIdx.x] = values[row][column];
      __syncthreads();
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        values[row][column] += exchange[row][threadIdx.x ^ 1 << bit];
      __syncthreads();
    }
  }
}

// Takes each part's sums. A term is a tap of the weights or, after the last tap, the bias.
struct FilterGradient {
  View dweight;
  View dbias;
  int64_t channels;
  int width;
  int64_t parts;
  float* partial_sums = nullptr;  // (part, term, channel); none where one part is the whole

  FilterGradient(const Conv& conv, const Gradients& gradients, int64_t parts, Context& context);

  // Adds the parts, in a launch of its own. With no parts the gradient is zero.
  void finish(const Context& context) const;

  CONV_DEVICE void put_total(int64_t channel, int term, float sum) const {
    if (term < width) store(dweight, 0, channel, term, sum);
    if (term == width && dbias) store(dbias, 0, channel, 0, sum);
  }

  template <int kChannels>
  CONV_DEVICE void put(int64_t part, int64_t channel, int term,
                       const float (&sums)[kChannels]) const {
    if (parts > 1)
      return Packed<float, kChannels>::round(sums).store(
          partial_sums + (part * (width + 1) + term) * channels + channel);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) put_total(channel + c, term, sums[c]);
  }

  // The rows of `sums` are the weights by lag, and then the bias.
  template <int kRows, int kChannels>
  CONV_DEVICE void put(int64_t part, int64_t channel, TapMask taps,
                       float (&sums)[kRows][kChannels]) const {
    int term = width;
#pragma unroll 1
    for (int row = 0; row < kRows; ++row) {
      if (row == kRows - 1 || counts(taps, row))
        put(part, channel, row == kRows - 1 ? width : --term, sums[0]);
      // An index known only at run time would move the sums out of registers.
#pragma unroll
      for (int i = 0; i < (kRows - 1) * kChannels; ++i)
        sums[i / kChannels][i % kChannels] = sums[i / kChannels + 1][i % kChannels];
    }
  }

  // The whole block calls it, with each thread's sums for its channel.
  template <int kRows>
  CONV_DEVICE void put_channel(const ChannelBlocks& blocks, TapMask taps,
                               float (&sums)[kRows][1]) const {
    sum_over_threads(sums, 0, blocks.lane_bits);
    if (blocks.channel() < channels && blocks.lane() == 0)
      put(blocks.part(), blocks.channel(), taps, sums);
  }
};

}  // namespace causal_conv1d::gpu
