// Steps through an array of floats as many at a time as the card's instructions take: those of
// PackedFloats. Each element is rounded the same either way.
#pragma once

#include "vendor.h"

namespace causal_conv1d::gpu {

template <int kCount>
struct Simd {
  using Floats = std::conditional_t<kCount % 2 == 0, PackedFloats, float>;
  static constexpr int kFloats = sizeof(Floats) / sizeof(float);

  // An array for values that a loop carries. ptxas would keep the floats of a plain one apart, and
  // move them together in every turn.
  struct Array {
    Floats parts[kCount / kFloats];

    CONV_DEVICE float operator[](int i) const {
      if constexpr (kFloats == 1)
        return parts[i];
      else
        return parts[i / 2][i % 2];
    }
  };

  // The elements from `i` on.
  template <typename Values>
  static CONV_DEVICE Floats get(const Values& values, int i) {
    if constexpr (kFloats == 1)
      return values[i];
    else
      return {values[i], values[i + 1]};
  }
  static CONV_DEVICE Floats get(const Array& values, int i) { return values.parts[i / kFloats]; }

  static CONV_DEVICE Floats all(float value) { return Floats(value); }

  static CONV_DEVICE void set(float* values, int i, Floats floats) {
    if constexpr (kFloats == 1)
      values[i] = floats;
    else
      values[i] = floats[0], values[i + 1] = floats[1];
  }
  static CONV_DEVICE void set(Array& values, int i, Floats floats) {
    values.parts[i / kFloats] = floats;
  }

  template <typename Sums, typename Terms>
  static CONV_DEVICE void add(Sums&& sums, const Terms& terms, int i) {
    set(sums, i, get(sums, i) + get(terms, i));
  }

  template <typename Sums, typename A, typename B>
  static CONV_DEVICE void add_product(Sums&& sums, const A& a, const B& b, int i) {
    set(sums, i, multiply_add(get(a, i), get(b, i), get(sums, i)));
  }
};

}  // namespace causal_conv1d::gpu
