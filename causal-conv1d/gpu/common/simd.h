// Steps through an array of floats as many at a time as the card's instructions take: two on CDNA 2
// and later, and otherwise one. Each element is rounded the same either way.
#pragma once

#include "vendor.h"

namespace causal_conv1d::gpu {

template <int kCount>
struct Simd {
  using Floats = std::conditional_t<kCount % 2 == 0, PackedFloats, float>;
  static constexpr int kFloats = sizeof(Floats) / sizeof(float);

  // The elements from `i` on.
  template <typename Values>
  static CONV_DEVICE Floats get(const Values& values, int i) {
    if constexpr (kFloats == 1)
      return values[i];
    else
      return {values[i], values[i + 1]};
  }

  static CONV_DEVICE void set(float* values, int i, Floats floats) {
    if constexpr (kFloats == 1)
      values[i] = floats;
    else
      values[i] = floats[0], values[i + 1] = floats[1];
  }

  static CONV_DEVICE void add(float* sums, const float* terms, int i) {
    set(sums, i, get(sums, i) + get(terms, i));
  }

  static CONV_DEVICE void add_product(float* sums, const float* a, const float* b, int i) {
    set(sums, i, multiply_add(get(a, i), get(b, i), get(sums, i)));
  }
};

}  // namespace causal_conv1d::gpu
