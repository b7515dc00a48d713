// The activations and their derivatives, written once for every backend.
#pragma once

#include "views.h"

namespace causal_conv1d {

// The values are the `activation` argument of the ops.
enum class Activation : int32_t { kIdentity, kSilu, kRelu, kCount };

// `Math::sigmoid` is the backend's own, as each processor has a different fast way to it.
// `Real` is a float, or a vector of them.
template <typename Math, typename Real>
CONV_INLINE Real activate(Activation activation, Real sum) {
  if (activation == Activation::kSilu) return sum * Math::sigmoid(sum);
  if (activation == Activation::kRelu) return sum <= 0.0f ? Real{} : sum;  // keeps a NaN
  return sum;
}

// The gradient of `sum`, given the gradient of its activation.
template <typename Math, typename Real>
CONV_INLINE Real activation_gradient(Activation activation, Real sum, Real dout) {
  if (activation == Activation::kSilu) {
    const Real sigmoid = Math::sigmoid(sum);
    const Real scaled = dout * sigmoid;
    return scaled + scaled * (sum - sum * sigmoid);
  }
  if (activation == Activation::kRelu) return sum <= 0.0f ? Real{} : dout;
  return dout;
}

}  // namespace causal_conv1d
