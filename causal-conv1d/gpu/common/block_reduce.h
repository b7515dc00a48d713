// Sums over threads of a block, through shared memory and in a fixed order.
#pragma once

#include "../tuning.h"
#include "vendor.h"

namespace causal_conv1d::gpu {

// The threads of a block whose indices differ only in bits [low_bit, high_bit).
struct ThreadGroup {
  int low_bit, high_bit;

  CONV_DEVICE int size() const { return 1 << (high_bit - low_bit); }
  CONV_DEVICE int own_rank() const { return threadIdx.x >> low_bit & (size() - 1); }
  CONV_DEVICE int thread(int rank) const {
    return threadIdx.x + (rank - own_rank()) * (1 << low_bit);
  }
};

// Shared memory. The extra float in each row avoids bank conflicts. Four channels of 7 taps
// leave no room for it in a block's 48 KiB.
template <int kRows, int kColumns>
using ReduceSpace = float[kColumns][kRows][kThreads + (kColumns < 4 || kRows < 8)];

// Adds up `values` over each group. Its threads share the rows of the result, and call
// `take(row, sums)` for theirs. The whole block calls it, once.
template <int kRows, int kColumns, typename Take>
CONV_DEVICE void block_reduce(ReduceSpace<kRows, kColumns>& exchange, ThreadGroup group,
                              const float (&values)[kRows][kColumns], Take take) {
#pragma unroll
  for (int i = 0; i < kRows * kColumns; ++i)
    exchange[i % kColumns][i / kColumns][threadIdx.x] = values[i / kColumns][i % kColumns];
  __syncthreads();
  // In a large group, a few threads would add long rows while the rest idle. So all pre-add first.
  constexpr int kFold = 1 << kFoldBits;
  int terms = group.size();
  if (kColumns == 1 && terms > 2 * kFold) {
    terms /= kFold;
#pragma unroll 1
    for (int job = group.own_rank(); job < kRows * terms; job += group.size()) {
      float* row = exchange[0][job >> (group.high_bit - group.low_bit - kFoldBits)];
      const int first = job & (terms - 1);
      float sum = 0.0f;
#pragma unroll
      for (int i = 0; i < kFold; ++i) sum += row[group.thread(first + i * terms)];
      row[group.thread(first)] = sum;
    }
    __syncthreads();
  }
#pragma unroll 1
  for (int row = group.own_rank(); row < kRows; row += group.size()) {
    float sums[kColumns] = {};
#pragma unroll 4
    for (int rank = 0; rank < terms; ++rank) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column)
        sums[column] += exchange[column][row][group.thread(rank)];
    }
    take(row, sums);
  }
}

// Each `Owner` has a shared array of its own. In an unoptimised build nvcc puts an array at one
// offset in all kernels that use it, and the gap before it can overflow shared memory.
template <typename Owner = void, int kRows, int kColumns, typename Take>
CONV_DEVICE void block_reduce(ThreadGroup group, const float (&values)[kRows][kColumns],
                              Take take) {
  __shared__ ReduceSpace<kRows, kColumns> exchange;
  block_reduce(exchange, group, values, take);
}

}  // namespace causal_conv1d::gpu
