// The arithmetic on one channel group of a staged tile. Counts and offsets are in floats, and each
// loop runs on to the end of its last vector.
#pragma once

#include "tile.h"

namespace causal_conv1d::cpu::CONV_ISA {

// Independent sums in flight, to cover the latency of a multiply-add.
constexpr int kUnroll = 4;

// Tap k of the output at `at` reads the input at `at + first + k * step`.
struct Taps {
  const float* weights;  // a vector for each tap
  int width;
  int first;
  int step;
  const int32_t* ids;  // `seq_idx`, laid out like the inputs; null where no tap is masked
};

template <bool kMasked>
inline Vector tap_input(const Taps& taps, const float* inputs, int at, int offset) {
  const Vector values = read(inputs + at + offset);
  if constexpr (!kMasked) return values;
  const Ints id = read<Ints>(taps.ids + at);
  return keep_where(id >= 0, keep_where(read<Ints>(taps.ids + at + offset) == id, values));
}

template <bool kMasked, int kVectors>
inline void convolve_vectors(const Taps& taps, Vector bias, const float* inputs, float* sums,
                             int at) {
  Vector sum[kVectors];
  for (int v = 0; v < kVectors; ++v) sum[v] = bias;
  for (int tap = 0, offset = taps.first; tap < taps.width; ++tap, offset += taps.step) {
    const Vector weight = read(taps.weights + tap * kLanes);
    for (int v = 0; v < kVectors; ++v) {
      sum[v] =
          multiply_add(weight, tap_input<kMasked>(taps, inputs, at + v * kLanes, offset), sum[v]);
    }
  }
  for (int v = 0; v < kVectors; ++v) write(sums + at + v * kLanes, sum[v]);
}

template <bool kMasked>
inline void convolve_range(Taps taps, Vector bias, const float* inputs, float* sums, int at,
                           int end) {
  for (; at + (kUnroll - 1) * kLanes < end; at += kUnroll * kLanes) {
    convolve_vectors<kMasked, kUnroll>(taps, bias, inputs, sums, at);
  }
  for (; at < end; at += kLanes) convolve_vectors<kMasked, 1>(taps, bias, inputs, sums, at);
}

// Adds the bias and then the taps in order. `sums` may overlap inputs that no later output reads.
inline void convolve(const Taps& taps, Vector bias, const float* inputs, float* sums, int begin,
                     int end) {
  if (taps.ids) return convolve_range<true>(taps, bias, inputs, sums, begin, end);
  convolve_range<false>(taps, bias, inputs, sums, begin, end);
}

// The sum of `gradients` times the inputs `offset` away: one tap's gradient, lane by lane.
template <bool kMasked>
inline Vector correlate(const Taps& taps, const float* gradients, const float* inputs, int offset,
                        int count) {
  Vector sum[kUnroll] = {};
  int at = 0;
  while (at + kUnroll * kLanes <= count) {
    for (int v = 0; v < kUnroll; ++v, at += kLanes) {
      sum[v] =
          multiply_add(read(gradients + at), tap_input<kMasked>(taps, inputs, at, offset), sum[v]);
    }
  }
  Ints lane;
  for (int index = 0; index < kLanes; ++index) lane[index] = index;
  for (; at < count; at += kLanes) {
    // Past the end a gradient is 0, but an input may be NaN.
    const Vector values =
        keep_where(lane < count - at, tap_input<kMasked>(taps, inputs, at, offset));
    sum[0] = multiply_add(read(gradients + at), values, sum[0]);
  }
  for (int v = 1; v < kUnroll; ++v) sum[0] += sum[v];
  return sum[0];
}

inline Vector total(const float* values, int count) {
  Vector sum = {};
  for (int at = 0; at < count; at += kLanes) sum += read(values + at);
  return sum;
}

inline void clear_padding(const int32_t* ids, float* values, int count) {
  for (int at = 0; ids && at < count; at += kLanes) {
    write(values + at, keep_where(read<Ints>(ids + at) >= 0, read(values + at)));
  }
}

// Calls `body` with the activation as a constant, which lets the compiler vectorise a loop over it.
template <int kCandidate = 0, typename Body>
inline void with_activation(Activation activation, Body&& body) {
  constexpr auto kActivation = static_cast<Activation>(kCandidate);
  if constexpr (kActivation != Activation::kCount) {
    if (activation == kActivation) return body(std::integral_constant<Activation, kActivation>());
    with_activation<kCandidate + 1>(activation, body);
  }
}

inline int whole_vectors(int count) { return (count + kLanes - 1) & -kLanes; }

// Each caller of activation.h is flattened. Past its inlining budget, GCC would call an `activate`
// that was compiled without this ISA, for one element at a time: ten times slower.
[[gnu::flatten]] inline void activate_all(Activation activation, float* sums, int count) {
  with_activation(activation, [=](auto constant) {
    for (int at = 0; at < whole_vectors(count); ++at) sums[at] = activate<Math>(constant, sums[at]);
  });
}

// Turns the gradients of the outputs into those of `sums`, their values before the activation.
[[gnu::flatten]] inline void activation_backward(Activation activation, const float* sums,
                                                 float* gradients, int count) {
  with_activation(activation, [=](auto constant) {
    for (int at = 0; at < whole_vectors(count); ++at) {
      gradients[at] = activation_gradient<Math>(constant, sums[at], gradients[at]);
    }
  });
}

}  // namespace causal_conv1d::cpu::CONV_ISA
