// Sums over an aligned group of up to 32 lanes, which must all take part.
#pragma once

#include "vendor.h"

namespace causal_conv1d::gpu {

// Adds up each of kCount values over kLanes. A lane gets one total: the first kLanes / kCount lanes
// that of the first value, and so on. At each step it hands half of its values to the lane that it
// adds from, which takes far fewer shuffles than a sum for each value. The additions pair up alike
// for any kCount, so the bits don't depend on it.
template <int kLanes, int kCount>
CONV_DEVICE float scattered_total(const float (&values)[kCount]) {
  static_assert(kCount <= kLanes);
  constexpr int kOther = kLanes / 2, kHalf = kCount / 2;
  if constexpr (kLanes == 1) {
    return values[0];
  } else if constexpr (kCount == 1) {
    return scattered_total<kOther>({values[0] + shuffle_xor<kOther>(values[0])});
  } else {
    const bool is_upper = threadIdx.x & kOther;
    float kept[kHalf];
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const float lower = values[i], upper = values[kHalf + i];
      kept[i] = (is_upper ? upper : lower) + shuffle_xor<kOther>(is_upper ? lower : upper);
    }
    return scattered_total<kOther>(kept);
  }
}

// Gives every lane all the results that the lanes have made of their scattered totals.
template <int kLanes, int kIndex = 0, int kCount>
CONV_DEVICE void gather_results(float own, float (&results)[kCount]) {
  if constexpr (kCount == 1) {
    results[0] = own;
  } else if constexpr (kIndex < kCount) {
    results[kIndex] = broadcast<kLanes, kIndex * kLanes / kCount>(own);
    gather_results<kLanes, kIndex + 1>(own, results);
  }
}

}  // namespace causal_conv1d::gpu
