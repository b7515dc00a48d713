// The arithmetic of the tuned kernels: a filter and its latest inputs, held in registers.
//
// Arrays are indexed by lag: 0 is the newest input. A TapMask has bit `lag` set where that tap
// counts. A tap that doesn't count is skipped, never multiplied by zero, so no NaN leaks through.
// That also lets a window of 4 or 8 taps serve every narrower filter.
#pragma once

#include "../problem.h"
#include "packed.h"

namespace causal_conv1d::gpu {

constexpr int kMaxWindow = 8;

using TapMask = uint32_t;
constexpr TapMask kAllTaps = ~TapMask{0};

CONV_INLINE TapMask taps_of(const Filter& filter) { return (TapMask{1} << filter.width) - 1; }

CONV_DEVICE bool counts(TapMask taps, int lag) { return taps >> lag & 1; }

// Branches once on the activation, and hands it to `body` as a constant.
template <int kCode = 1, typename Body>
CONV_DEVICE void with_activation(Activation activation, Body body) {
#ifdef FIXED_SILU
  body(Activation::kSilu);
#else
  if constexpr (kCode == static_cast<int>(Activation::kCount)) {
    body(Activation::kIdentity);
  } else if (activation == static_cast<Activation>(kCode)) {
    body(static_cast<Activation>(kCode));
  } else {
    with_activation<kCode + 1>(activation, body);
  }
#endif
}

template <int kTaps, int kChannels>
struct Window {
  float weights[kTaps][kChannels];
  float biases[kChannels];
  float inputs[kTaps][kChannels];

  // Weights of type T that lie together, as most do, come in a few wide loads.
  template <typename T>
  CONV_DEVICE void load_filter(const Filter& filter, int64_t channel) {
    AnyElement bias[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (filter.bias)
        bias[c] = AnyElement::load(filter.bias, (channel + c) * filter.bias.channel_stride);
    }
    if (!load_packed_weights<T, kTaps>(filter, channel) &&
        !load_packed_weights<T, kTaps - 1>(filter, channel)) {
      load_strided_weights(filter, channel);
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) biases[c] = bias[c].value(filter.bias.dtype);
  }

  template <typename Values>
  CONV_DEVICE void push(const Values& values) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int lag = kTaps - 1; lag > 0; --lag) inputs[lag][c] = inputs[lag - 1][c];
      inputs[0][c] = values[c];
    }
  }

  // In the order of sum_at.
  CONV_DEVICE void sum(TapMask taps, float (&sums)[kChannels]) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c] = biases[c];
#pragma unroll
    for (int lag = kTaps - 1; lag >= 0; --lag) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (counts(taps, lag)) sums[c] = fmaf(weights[lag][c], inputs[lag][c], sums[c]);
      }
    }
  }

  // The outputs at the newest input. Padding is where not even that input counts.
  CONV_DEVICE void output(Activation activation, TapMask taps, float (&outputs)[kChannels]) const {
    sum(taps, outputs);
    with_activation(activation, [&](Activation constant) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float output = activate<Math>(constant, outputs[c]);
        outputs[c] = counts(taps, 0) ? output : 0.0f;
      }
    });
  }

 private:
  template <typename T, int kWidth>
  CONV_DEVICE bool load_packed_weights(const Filter& filter, int64_t channel) {
    if constexpr (kWidth > 1 && kWidth * kChannels * sizeof(T) % 4 == 0) {
      using Weights = Packed<T, kWidth * kChannels>;
      const View& weight = filter.weight;
      if (filter.width == kWidth && weight.dtype == kDTypeOf<T> && weight.time_stride == 1 &&
          weight.channel_stride == kWidth && is_aligned(weight.data, Weights::kAlignment)) {
        const Weights packed = Weights::load(static_cast<const T*>(weight.data) + channel * kWidth);
#pragma unroll
        for (int i = 0; i < kTaps * kChannels; ++i) {
          const int lag = i / kChannels, c = i % kChannels;
          weights[lag][c] = lag < kWidth ? packed[(c + 1) * kWidth - 1 - lag] : 0.0f;
        }
        return true;
      }
    }
    return false;
  }

  CONV_DEVICE void load_strided_weights(const Filter& filter, int64_t channel) {
#pragma unroll
    for (int i = 0; i < kTaps * kChannels; ++i) {
      const int lag = i / kChannels, c = i % kChannels;
      // A tap that the filter lacks repeats the oldest, to keep a branch from between the loads.
      weights[lag][c] = load(filter.weight, 0, channel + c, max(filter.width - 1 - lag, 0));
    }
  }
};

// Adds up gradients as the window slides. An input's gradient is whole kTaps - 1 steps after it.
template <int kTaps, int kChannels>
struct GradientWindow : Window<kTaps, kChannels> {
  float dinputs[kTaps][kChannels];
  float dfilter[kTaps + 1][kChannels] = {};  // the weights by lag, then the bias

  CONV_DEVICE void clear_dinputs() {
#pragma unroll
    for (int i = 0; i < kTaps * kChannels; ++i) dinputs[i / kChannels][i % kChannels] = 0.0f;
  }

  CONV_DEVICE const float (&finished_dinput() const)[kChannels] { return dinputs[kTaps - 1]; }

  // Takes the gradient of the output at the newest input. Two threads step over the outputs at
  // their border, and only the one that `owns` an output adds it to the filter's gradient.
  template <typename Values>
  CONV_DEVICE void step(Activation activation, TapMask taps, const Values& dout, bool owns) {
    float dsums[kChannels];
    with_activation(activation, [&](Activation constant) {
      this->sum(taps, dsums);
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        dsums[c] = activation_gradient<Math>(constant, dsums[c], dout[c]);
    });
    const TapMask owned_taps = owns ? taps : 0;
#pragma unroll
    for (int lag = kTaps - 1; lag >= 0; --lag) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        float& dinput = dinputs[lag][c];
        dinput = lag > 0 ? dinputs[lag - 1][c] : 0.0f;
        if (counts(taps, lag)) dinput = fmaf(this->weights[lag][c], dsums[c], dinput);
        if (counts(owned_taps, lag))
          dfilter[lag][c] = fmaf(this->inputs[lag][c], dsums[c], dfilter[lag][c]);
        if (lag == 0 && counts(owned_taps, 0)) dfilter[kTaps][c] += dsums[c];
      }
    }
  }
};

}  // namespace causal_conv1d::gpu
