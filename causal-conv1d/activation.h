// The activations and their derivatives, written once for every backend.
#pragma once

#include "views.h"

namespace causal_conv1d {

// The values are the `activation` argument of the ops.
enum class Activation : int32_t { kIdentity, kSilu, kRelu, kCount };

// `value`, or 0 where `sum` is at most 0. So a NaN is kept.
template <typename Real>
CONV_INLINE Real if_positive(Real sum, Real value) {
  return sum <= 0.0f ? Real{} : value;
}

// An activation that a switch doesn't list would run as the identity.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"

// `Math` is the backend's own, as each processor has a different fast way to a sigmoid. `Real` is a
// float, or a vector of them. Multiply-adds are written out, so that both round alike.
template <typename Math, typename Real>
CONV_INLINE Real activate(Activation activation, Real sum) {
  switch (activation) {
    case Activation::kSilu:
      return sum * Math::sigmoid(sum);
    case Activation::kRelu:
      return if_positive(sum, sum);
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
      return Math::multiply_add(scaled, Math::multiply_add(-sum, sigmoid, sum), scaled);
    }
    case Activation::kRelu:
      return if_positive(sum, dout);
    case Activation::kIdentity:
    case Activation::kCount:
      break;
  }
  return dout;
}

#pragma GCC diagnostic pop

}  // namespace causal_conv1d
