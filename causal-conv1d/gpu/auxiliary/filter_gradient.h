// Adds up the gradients of the weights and the bias without atomics. Every sum has a fixed order,
// so the result is the same in every run.
#pragma once

#include "../common/filter.h"
#include "../common/launch.h"

namespace causal_conv1d::gpu {

// The threads of a block whose indices differ only in bits [low_bit, high_bit).
struct ThreadGroup {
  int low_bit, high_bit;

  CONV_DEVICE int count() const { return 1 << (high_bit - low_bit); }
  CONV_DEVICE int own_index() const { return threadIdx.x >> low_bit & (count() - 1); }
  CONV_DEVICE int thread(int index) const {
    return threadIdx.x + (index - own_index()) * (1 << low_bit);
  }
};

// Adds up `values` over the sharers, who split the rows among them and call `take(row, sums)`. The
// whole block calls it, once. Each `Owner` has a shared array of its own: unoptimised, nvcc gives
// an array one offset in all kernels that use it, and the gap before it can overflow shared memory.
template <typename Owner = void, int kRows, int kColumns, typename Take>
CONV_DEVICE void block_reduce(ThreadGroup sharers, const float (&values)[kRows][kColumns],
                              Take take) {
  // The extra float puts each row in other banks.
  __shared__ float exchange[kColumns][kRows][kThreads + 1];
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i)
    exchange[i % kColumns][i / kColumns][threadIdx.x] = values[i / kColumns][i % kColumns];
  __syncthreads();
  // A small input would wait for the few threads that add up a long row, so all shorten it first.
  constexpr int kFoldBits = 3, kFold = 1 << kFoldBits;
  int terms = sharers.count();
  if (kColumns == 1 && terms > 2 * kFold) {
    terms /= kFold;
#pragma unroll 1
    for (int job = sharers.own_index(); job < kRows * terms; job += sharers.count()) {
      float* row = exchange[0][job >> (sharers.high_bit - sharers.low_bit - kFoldBits)];
      const int first = job & (terms - 1);
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kFold; ++i) sum += row[sharers.thread(first + i * terms)];
      row[sharers.thread(first)] = sum;
    }
    __syncthreads();
  }
#pragma unroll 1
  for (int row = sharers.own_index(); row < kRows; row += sharers.count()) {
    float sums[kColumns] = {};
#pragma unroll 4
    for (int index = 0; index < terms; ++index) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column)
        sums[column] += exchange[column][row][sharers.thread(index)];
    }
    take(row, sums);
  }
}

// Takes each part's sums. A term is a tap of the weights or, after the last tap, the bias.
struct FilterGradient {
  View dweight;
  View dbias;
  int64_t channels;
  int width;
  int64_t splits;
  float* partial_sums = nullptr;  // (part, term, channel); none where one part is the whole

  FilterGradient(const Conv& conv, const Gradients& gradients, int64_t splits, Context& context);

  // Adds the splits, in a launch of its own. With no splits the gradient is zero.
  void finish(const Context& context) const;

  CONV_DEVICE void put_total(int64_t channel, int term, float sum) const {
    if (term < width) store(dweight, 0, channel, term, sum);
    if (term == width && dbias) store(dbias, 0, channel, 0, sum);
  }

  template <int kChannels>
  CONV_DEVICE void put(int64_t part, int64_t channel, int term,
                       const float (&sums)[kChannels]) const {
    if (splits > 1)
      return Vec<float, kChannels>::round(sums).store(
          partial_sums + (part * (width + 1) + term) * channels + channel);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) put_total(channel + c, term, sums[c]);
  }

  // The rows of a window's sums are its kTaps weights by lag, and then the bias.
  template <int kTaps, int kChannels>
  CONV_DEVICE void put_row(int64_t part, int64_t channel, TapMask taps, int row,
                           const float (&sums)[kChannels]) const {
    if (part < splits && channel < channels && (row == kTaps || counts(taps, row)))
      put(part, channel, row == kTaps ? width : __popc(taps >> row) - 1, sums);
  }

  // Adds up such rows over the sharers first. The whole block calls it.
  template <typename Owner = void, int kRows, int kChannels>
  CONV_DEVICE void put_shared(ThreadGroup sharers, int64_t part, int64_t channel, TapMask taps,
                              const float (&sums)[kRows][kChannels]) const {
    block_reduce<Owner>(sharers, sums, [&](int row, const float (&totals)[kChannels]) {
      put_row<kRows - 1>(part, channel, taps, row, totals);
    });
  }

  template <int kRows>
  CONV_DEVICE void put_channel(const ChannelBlocks& blocks, TapMask taps,
                               const float (&sums)[kRows][1]) const {
    put_shared({0, blocks.lane_bits}, blocks.part(), blocks.channel(), taps, sums);
  }
};

}  // namespace causal_conv1d::gpu
