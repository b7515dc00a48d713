// The forward's fast path: straight from `x` to the output, where both are contiguous and no tap is
// masked. A call owns one contiguous run of outputs. Nothing is staged, so memory traffic and
// arithmetic overlap fully.
#pragma once

#include "arithmetic.h"

namespace causal_conv1d::cpu::CONV_ISA {

// Contiguous outputs: of one channel along time, or of one token across channels.
struct Run {
  const float* filter;  // a vector for each tap, then one for the bias
  int filter_pitch;     // floats from one output vector's filter to the next one's
  int width;
  int64_t tap_step;            // elements of `x` between taps
  int64_t x_ahead, out_ahead;  // how many bytes ahead to prefetch
};

// Must round as `convolve` and `activate_all` do, so that both paths give the same bits.
template <Activation kActivation, int kVectors, typename T>
[[gnu::always_inline, gnu::flatten]] inline void convolve_fast(const Run& run, const float* filter,
                                                               const T* x, T* out) {
  for (size_t byte = 0; byte < kVectors * kLanes * sizeof(T); byte += kCacheLineBytes) {
    fetch(reinterpret_cast<uintptr_t>(x) + run.x_ahead + byte);
    fetch(reinterpret_cast<uintptr_t>(out) + run.out_ahead + byte);
  }
  Vector sum[kVectors];
  for (int v = 0; v < kVectors; ++v)
    sum[v] = read(filter + v * run.filter_pitch + run.width * kLanes);
  for (int tap = 0; tap < run.width; ++tap) {
    const T* inputs = x - (run.width - 1 - tap) * run.tap_step;
    for (int v = 0; v < kVectors; ++v) {
      const Vector weight = read(filter + v * run.filter_pitch + tap * kLanes);
      sum[v] = multiply_add(weight, widen(inputs + v * kLanes), sum[v]);
    }
  }
  float values[kVectors * kLanes];
  for (int v = 0; v < kVectors; ++v) write(values + v * kLanes, sum[v]);
#pragma GCC unroll 4
  for (float& value : values) value = activate<Math>(kActivation, value);
  for (int v = 0; v < kVectors; ++v) narrow(out + v * kLanes, read(values + v * kLanes));
}

// `count` is a multiple of kLanes.
template <Activation kActivation, typename T>
void convolve_run(Run run, const T* x, T* out, int count) {
  const float* filter = run.filter;
  int at = 0;
  for (; at + kUnroll * kLanes <= count;
       at += kUnroll * kLanes, filter += kUnroll * run.filter_pitch) {
    convolve_fast<kActivation, kUnroll>(run, filter, x + at, out + at);
  }
  for (; at < count; at += kLanes, filter += run.filter_pitch) {
    convolve_fast<kActivation, 1>(run, filter, x + at, out + at);
  }
}

}  // namespace causal_conv1d::cpu::CONV_ISA
