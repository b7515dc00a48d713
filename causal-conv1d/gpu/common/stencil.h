// A stencil is a thread's filter and its latest inputs, in registers and indexed by lag.
#pragma once

#include "filter.h"
#include "simd.h"

namespace causal_conv1d::gpu {

template <int kTaps, int kChannels>
struct Stencil {
  using Channels = Simd<kChannels>;

  FilterRegisters<kTaps, kChannels> filter;
  typename Channels::Array inputs[kTaps];

  template <typename Values>
  CONV_DEVICE void push(const Values& values) {
#pragma unroll
    for (int lag = kTaps - 1; lag > 0; --lag) inputs[lag] = inputs[lag - 1];
#pragma unroll
    for (int c = 0; c < kChannels; c += Channels::kFloats)
      Channels::set(inputs[0], c, Channels::get(values, c));
  }

  // Every kernel adds in this order, the bias and then the taps from the oldest, so whole, chunked
  // and token-by-token runs agree bit for bit. The sums are unspecified in padding.
  CONV_DEVICE void sum(TapMask taps, float (&sums)[kChannels]) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c] = filter.biases[c];
#pragma unroll
    for (int lag = kTaps - 1; lag >= 0; --lag) {
#pragma unroll
      for (int c = 0; c < kChannels; c += Channels::kFloats) {
        if (lag == 0 || has_tap(taps, lag))
          Channels::add_product(sums, filter.weights[lag], inputs[lag], c);
      }
    }
  }

  // The outputs at the newest input. Padding is where no tap counts. Don't test bit 0 for it: with
  // several stencils unrolled, ptxas 13.0 gives them all the last one's bit.
  CONV_DEVICE void output(Activation activation, TapMask taps, float (&outputs)[kChannels]) const {
    sum(taps, outputs);
    with_activation(activation, [&](Activation constant) {
#pragma unroll
      for (int c = 0; c < kChannels; c += Channels::kFloats) {
        const auto output = activate<Math>(constant, Channels::get(outputs, c));
        Channels::set(outputs, c, taps != 0 ? output : 0.0f);
      }
    });
  }
};

// Turns the gradients of some channels' outputs into those of their `sums`.
template <int kChannels>
CONV_DEVICE void backpropagate(Activation activation, const float (&sums)[kChannels],
                               float (&gradients)[kChannels]) {
  using Channels = Simd<kChannels>;
#pragma unroll
  for (int c = 0; c < kChannels; c += Channels::kFloats) {
    const auto sum = Channels::get(sums, c), dout = Channels::get(gradients, c);
    Channels::set(gradients, c, activation_gradient<Math>(activation, sum, dout));
  }
}

// Adds up gradients as the stencil slides. An input's gradient is complete kTaps - 1 steps later.
template <int kTaps, int kChannels>
struct GradientStencil : Stencil<kTaps, kChannels> {
  using Channels = Simd<kChannels>;

  float dinputs[kTaps][kChannels];
  typename Channels::Array dfilter[kTaps + 1] = {};  // the weights by lag, then the bias

  CONV_DEVICE void clear_dinputs() {
#pragma unroll
    for (int i = 0; i < kTaps * kChannels; ++i) dinputs[i / kChannels][i % kChannels] = 0.0f;
  }

  // Takes the gradient of the output at the newest input. The outputs in a tile's halo are also the
  // next tile's, and only the thread that `owns` an output adds it to the filter's gradient.
  CONV_DEVICE void step(Activation activation, TapMask taps, const float* douts, bool owns) {
    float sums[kChannels], dsums[kChannels];  // before the activation
#pragma unroll
    for (int c = 0; c < kChannels; ++c) dsums[c] = douts[c];
    with_activation(activation, [&](Activation constant) {
      this->sum(taps, sums);
      backpropagate(constant, sums, dsums);
    });
#pragma unroll
    for (int c = 0; c < kChannels; c += Channels::kFloats) {
#pragma unroll
      for (int lag = kTaps - 1; lag >= 0; --lag) {
        Channels::set(dinputs[lag], c, lag > 0 ? Channels::get(dinputs[lag - 1], c) : 0.0f);
        if (has_tap(taps, lag))
          Channels::add_product(dinputs[lag], this->filter.weights[lag], dsums, c);
      }
    }
    // NVIDIA predicates instructions on single floats for free. Elsewhere one branch is cheaper.
    if constexpr (kBuiltForAmd || Channels::kFloats > 1) {
      if (!owns) return;
      keep_branch();
    }
#pragma unroll
    for (int c = 0; c < kChannels; c += Channels::kFloats) {
#pragma unroll
      for (int lag = kTaps - 1; lag >= 0; --lag) {
        if (owns && has_tap(taps, lag))
          Channels::add_product(dfilter[lag], this->inputs[lag], dsums, c);
      }
      if (owns && has_tap(taps, 0)) Channels::add(dfilter[kTaps], dsums, c);
    }
  }
};

// The tap mask away from any boundary. A filter has at least half its stencil's taps, so setting
// those bits as constants lets the compiler drop their tests. It is wrong for a width of 1.
template <int kTaps>
CONV_DEVICE TapMask unmasked_taps(const FilterLayout& layout) {
  return layout.taps | ((1 << kTaps / 2) - 1);
}

}  // namespace causal_conv1d::gpu
