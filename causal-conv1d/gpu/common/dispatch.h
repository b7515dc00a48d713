// Turns run-time values into template arguments, by handing a constant to a generic lambda.
#pragma once

#include <stdexcept>
#include <string>

#include "../../views.h"
#include "vendor.h"

namespace causal_conv1d::gpu {

template <typename T>
struct TypeTag {
  using Type = T;
};

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

template <typename Body>
void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(TypeTag<float>{});
    case DType::kFloat16:
      return body(TypeTag<Half>{});
    case DType::kBFloat16:
      return body(TypeTag<BFloat16>{});
  }
  throw std::logic_error("no kernel for this dtype");
}

// Hands over the first of `kChoices` that is at least `value`.
template <int... kChoices, typename Body>
void with_at_least(int64_t value, Body body) {
  if (!((value <= kChoices && (body(Constant<kChoices>{}), true)) || ...)) {
    throw std::logic_error("no kernel for " + std::to_string(value));
  }
}

}  // namespace causal_conv1d::gpu
