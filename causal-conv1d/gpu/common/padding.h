// Where the padding at the end of a list begins.
#pragma once

#include "../tuning.h"
#include "vendor.h"

namespace causal_conv1d::gpu {

// How many of `count` entries there are up to the last that `is_real(index)`. The whole block calls
// it, once. Its threads take turns from the end, since padding may be most of a long list.
template <int kInFlight = 1, typename Integer, typename IsReal>
CONV_DEVICE Integer count_before_padding(Integer count, IsReal is_real) {
  const int thread = threadIdx.x;
  Integer own = 0;
#pragma unroll 1
  for (Integer end = count - thread; end > 0 && own == 0; end -= kInFlight * kThreads) {
#pragma unroll
    for (int turn = kInFlight - 1; turn >= 0; --turn) {
      const Integer index = end - 1 - turn * kThreads;
      if (is_real(index < 0 ? 0 : index) && index >= 0) own = index + 1;
    }
  }
  __shared__ Integer counts[kThreads];
  counts[thread] = own;
#pragma unroll 1
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (thread < half && counts[thread + half] > counts[thread])
      counts[thread] = counts[thread + half];
  }
  __syncthreads();
  return counts[0];
}

// Whether `cu_seqlens` is wrong. Each thread of the block gives the index of the first wrong offset
// that it saw. Engines leave stale offsets in the padding after their last live sequence. Those are
// allowed: `sequences` then shrinks to exclude that padding.
template <typename Integer, typename IsReal>
CONV_DEVICE bool offsets_are_wrong(Integer first_wrong, Integer& sequences, IsReal is_real) {
  if (!CONV_RARELY(__syncthreads_or(first_wrong <= sequences))) return false;
  sequences = count_before_padding(sequences, is_real);
  return __syncthreads_or(first_wrong <= sequences);
}

}  // namespace causal_conv1d::gpu
