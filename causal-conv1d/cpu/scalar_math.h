// The sigmoid that activation.h needs, free of branches and calls so that loops over it vectorise.
#pragma once

#include <cstdint>
#include <cstring>

namespace causal_conv1d::cpu {

template <bool kHasFma>
struct ScalarMath {
  [[gnu::always_inline]] static float multiply_add(float a, float b, float c) {
    return kHasFma ? __builtin_fmaf(a, b, c) : a * b + c;
  }

  // 1 / (1 + 2^(whole + fraction)). Latency limits it, so the chain of steps is kept short.
  [[gnu::always_inline]] static float sigmoid(float value) {
    constexpr float kMinusLog2E = -1.44269504f;
    constexpr float kRounder = 0x1.8p23f + 127;  // leaves a biased exponent in the low bits
    const float rounded = multiply_add(value, kMinusLog2E, kRounder);
    const float fraction = multiply_add(value, kMinusLog2E, kRounder - rounded);

    uint32_t bits;
    float scale;
    std::memcpy(&bits, &rounded, sizeof bits);
    bits <<= 23;
    std::memcpy(&scale, &bits, sizeof scale);

    // 2^fraction on [-1/2, 1/2], fitted by least squares to a relative error of 1e-7.
    const float square = fraction * fraction;
    const float low = multiply_add(fraction, 6.93146884e-1f, 1.0f);
    const float middle = multiply_add(fraction, 5.55089302e-2f, 2.40222380e-1f);
    const float high = multiply_add(fraction, 1.32186722e-3f, 9.67169832e-3f);
    const float series = multiply_add(square, multiply_add(square, high, middle), low);
    const float result = 1.0f / multiply_add(series, scale, 1.0f);
    // Beyond these the exponent wraps around.
    const float saturated = value > 0.0f ? 1.0f : 0.0f;
    return __builtin_fabsf(value) > 87.0f ? saturated : result;
  }
};

}  // namespace causal_conv1d::cpu
