// A sliding window: a thread's filter and its latest inputs, in registers and indexed by lag.
#pragma once

#include "filter.h"

namespace causal_conv1d::gpu {

template <int kTaps, int kChannels>
struct Window {
  FilterRegisters<kTaps, kChannels> filter;
  float inputs[kTaps][kChannels];

  template <typename Values>
  CONV_DEVICE void push(const Values& values) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int lag = kTaps - 1; lag > 0; --lag) inputs[lag][c] = inputs[lag - 1][c];
      inputs[0][c] = values[c];
    }
  }

  // Every kernel adds in this order, the bias and then the taps from the oldest, so whole, chunked
  // and token-by-token runs agree bit for bit. The sums are unspecified in padding.
  CONV_DEVICE void sum(TapMask taps, float (&sums)[kChannels]) const {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) sums[c] = filter.biases[c];
#pragma unroll
    for (int lag = kTaps - 1; lag >= 0; --lag) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        if (lag == 0 || counts(taps, lag))
          sums[c] = fmaf(filter.weights[lag][c], inputs[lag][c], sums[c]);
      }
    }
  }

  // The outputs at the newest input. Padding is where no tap counts. Don't test bit 0 for it: with
  // several windows unrolled, ptxas 13.0 gives them all the last one's bit.
  CONV_DEVICE void output(Activation activation, TapMask taps, float (&outputs)[kChannels]) const {
    sum(taps, outputs);
    with_activation(activation, [&](Activation constant) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const float output = activate<Math>(constant, outputs[c]);
        outputs[c] = taps != 0 ? output : 0.0f;
      }
    });
  }
};

// Adds up gradients as the window slides. An input's gradient is complete kTaps - 1 steps later.
template <int kTaps, int kChannels>
struct GradientWindow : Window<kTaps, kChannels> {
  float dinputs[kTaps][kChannels];
  float dfilter[kTaps + 1][kChannels] = {};  // the weights by lag, then the bias

  CONV_DEVICE void clear_dinputs() {
#pragma unroll
    for (int i = 0; i < kTaps * kChannels; ++i) dinputs[i / kChannels][i % kChannels] = 0.0f;
  }

  CONV_DEVICE const float (&finished_dinput() const)[kChannels] { return dinputs[kTaps - 1]; }

  // Takes the gradient of the output at the newest input. The outputs in a tile's halo are also the
  // next tile's, and only the thread that `owns` an output adds it to the filter's gradient.
  template <typename Values>
  CONV_DEVICE void step(Activation activation, TapMask taps, const Values& dout, bool owns) {
    float dsums[kChannels];  // the gradient before the activation
    with_activation(activation, [&](Activation constant) {
      this->sum(taps, dsums);
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        dsums[c] = activation_gradient<Math>(constant, dsums[c], dout[c]);
    });
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
#pragma unroll
      for (int lag = kTaps - 1; lag >= 0; --lag) {
        float& dinput = dinputs[lag][c];
        dinput = lag > 0 ? dinputs[lag - 1][c] : 0.0f;
        if (counts(taps, lag)) dinput = fmaf(this->filter.weights[lag][c], dsums[c], dinput);
        if (owns && counts(taps, lag))
          dfilter[lag][c] = fmaf(this->inputs[lag][c], dsums[c], dfilter[lag][c]);
      }
      if (owns && counts(taps, 0)) dfilter[kTaps][c] += dsums[c];
    }
  }
};

// The filter's taps, away from any boundary. A filter fills at least half its window, so those bits
// are constants, and the compiler drops their tests. A width of 1 breaks that, and can't use this.
template <int kTaps>
CONV_DEVICE TapMask unmasked_taps(const FilterLayout& layout) {
  return layout.taps | ((1 << kTaps / 2) - 1);
}

}  // namespace causal_conv1d::gpu
