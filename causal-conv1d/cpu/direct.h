// The forward pass straight from `x` to the output, where a vector's taps are all contiguous inputs
// of one sequence. With no tile between them, memory traffic and arithmetic overlap fully.
#pragma once

#include "track.h"

namespace causal_conv1d::cpu::CONV_LEVEL {

// Contiguous outputs: of one channel along time, or of one position across channels.
struct Line {
  const float* filter;  // a vector for each tap, then one for the bias
  int filter_pitch;     // floats from one output vector's filter to the next one's
  int width;
  int64_t tap_step;            // elements of `x` between taps
  int64_t x_ahead, out_ahead;  // how many bytes ahead to prefetch
};

// The same steps in the same order as `convolve` and `activate_all`.
template <Activation kActivation, int kVectors, typename T>
[[gnu::always_inline]] inline void convolve_direct(const Line& line, const float* filter,
                                                   const T* x, T* out) {
  for (size_t byte = 0; byte < kVectors * kLanes * sizeof(T); byte += kCacheLineBytes) {
    fetch(reinterpret_cast<uintptr_t>(x) + line.x_ahead + byte);
    fetch(reinterpret_cast<uintptr_t>(out) + line.out_ahead + byte);
  }
  Vector sum[kVectors];
  for (int v = 0; v < kVectors; ++v)
    sum[v] = read(filter + v * line.filter_pitch + line.width * kLanes);
  for (int tap = 0; tap < line.width; ++tap) {
    const T* inputs = x - (line.width - 1 - tap) * line.tap_step;
    for (int v = 0; v < kVectors; ++v) {
      const Vector weight = read(filter + v * line.filter_pitch + tap * kLanes);
      sum[v] = multiply_add(weight, widen(inputs + v * kLanes), sum[v]);
    }
  }
  float values[kVectors * kLanes];
  for (int v = 0; v < kVectors; ++v) write(values + v * kLanes, sum[v]);
#pragma GCC unroll 4
  for (float& value : values) value = activate<Math>(kActivation, value);
  for (int v = 0; v < kVectors; ++v) narrow(out + v * kLanes, read(values + v * kLanes));
}

// `count` is whole vectors.
template <Activation kActivation, typename T>
void convolve_line(Line line, const T* x, T* out, int count) {
  const float* filter = line.filter;
  int at = 0;
  for (; at + kUnroll * kLanes <= count;
       at += kUnroll * kLanes, filter += kUnroll * line.filter_pitch) {
    convolve_direct<kActivation, kUnroll>(line, filter, x + at, out + at);
  }
  for (; at < count; at += kLanes, filter += line.filter_pitch) {
    convolve_direct<kActivation, 1>(line, filter, x + at, out + at);
  }
}

}  // namespace causal_conv1d::cpu::CONV_LEVEL
