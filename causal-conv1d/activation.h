// The activations and their derivatives, written once for every backend.
#pragma once

#include "views.h"

namespace causal_conv1d {

// The values are the `activation` argument of the ops.
enum class Activation : int32_t { kIdentity, kSilu, kRelu, kCount };

// `Math::sigmoid` is the backend's own, as each processor has a different fast way to it.
template <typename Math>
CONV_INLINE float activate(Activation activation, float sum) {
  if (activation == Activation::kSilu) return sum * Math::sigmoid(sum);
  if (activation == Activation::kRelu) return sum <= 0.0f ? 0.0f : sum;  // keeps a NaN
  return sum;
}

// The gradient of `sum`, given the gradient of its activation.
template <typename Math>
CONV_INLINE float activation_gradient(Activation activation, float sum, float dout) {
  if (activation == Activation::kSilu) {
    const float sigmoid = Math::sigmoid(sum);
    const float scaled = dout * sigmoid;
    return scaled + scaled * (sum - sum * sigmoid);
  }
  if (activation == Activation::kRelu) return sum <= 0.0f ? 0.0f : dout;
  return dout;
}

}  // namespace causal_conv1d
