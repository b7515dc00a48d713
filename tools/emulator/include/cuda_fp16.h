#pragma once

#include "cuda_runtime.h"

// No operators and no implicit conversions, as in a ROCm build of torch.
struct __half {
  _Float16 value;
};

inline float __half2float(__half half) { return half.value; }
inline __half __float2half(float value) { return {static_cast<_Float16>(value)}; }
