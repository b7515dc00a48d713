// The activations and their derivatives, written once for every backend.
#pragma once

#include "views.h"

namespace causal_conv1d {

// The values are the `activation` argument of the ops.
enum class Activation : int32_t { kIdentity, kSilu, kRelu, kCount };

// An activation that a switch doesn't list would run as the identity.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"

// `Math::sigmoid` is the backend's own, as each processor has a different fast way to it.
// `Real` is a float, or a vector of them.
template <typename Math, typename Real>
CONV_INLINE Real activate(Activation activation, Real sum) {
  switch (activation) {
    case Activation::kSilu:
      return sum * Math::sigmoid(sum);
    case Activation::kRelu:
      return sum <= 0.0f ? Real{} : sum;  // keeps a NaN
    case Activation::kIdentity:
    case Activation::kCount:
      break;
  }
  return sum;
}

// The gradient of `sum`, given the gradient of its activation.
template <typename Math, typename Real>
CONV_INLINE Real activation_gradient(Activation activation, Real sum, Real dout) {
  switch (activation) {
    case Activation::kSilu: {
      const Real sigmoid = Math::sigmoid(sum);
      const Real scaled = dout * sigmoid;
      return scaled + scaled * (sum - sum * sigmoid);
    }
    case Activation::kRelu:
      return sum <= 0.0f ? Real{} : dout;
    case Activation::kIdentity:
    case Activation::kCount:
      break;
  }
  return dout;
}

#pragma GCC diagnostic pop

}  // namespace causal_conv1d
