// A filter held in registers, indexed by lag: 0 is the tap of the newest input.
//
// A TapMask has bit `lag` set where that tap counts. A tap that doesn't count is skipped, never
// multiplied by zero, so no NaN leaks through. That also lets one kernel serve every narrower
// filter, and a dilated one as a wider filter with holes.
#pragma once

#include "../../problem.h"
#include "vec.h"

namespace causal_conv1d::gpu {

using TapMask = uint32_t;

CONV_DEVICE bool counts(TapMask taps, int lag) { return taps >> lag & 1; }

// How a kernel loads its filter.
struct FilterLayout {
  TapMask taps = 0;
  bool packs = false;  // the weights and the bias are dense, aligned and of one dtype

  // `spacing` is the lag between one tap and the next.
  FilterLayout(const Filter& filter, int spacing) {
    for (int tap = 0; tap < filter.width; ++tap) taps |= TapMask{1} << tap * spacing;
    const View &weight = filter.weight, &bias = filter.bias;
    packs = spacing == 1 && weight.time_stride == 1 && weight.channel_stride == filter.width &&
            is_aligned(weight.data, kWidestAccess) &&
            (!bias || (bias.dtype == weight.dtype && bias.channel_stride == 1 &&
                       is_aligned(bias.data, kWidestAccess)));
  }
};

// Branches once on the activation, and hands it to `body` as a constant.
template <int kCode = 1, typename Body>
CONV_FLATTEN CONV_DEVICE void with_activation(Activation activation, Body body) {
  if constexpr (kCode == static_cast<int>(Activation::kCount)) {
    body(Activation::kIdentity);
  } else if (activation == static_cast<Activation>(kCode)) {
    body(static_cast<Activation>(kCode));
  } else {
    with_activation<kCode + 1>(activation, body);
  }
}

template <int kTaps, int kChannels>
struct FilterRegisters {
  float weights[kTaps][kChannels];
  float biases[kChannels];

  // Most filters have the dtype T of `x`, or are float32 under autocast.
  template <typename T>
  CONV_DEVICE void load(const Filter& filter, const FilterLayout& layout, int64_t channel) {
    if (layout.packs) {
      if (try_load_vectorized<T>(filter, channel)) return;
      if (sizeof(T) < 4 && try_load_vectorized<float>(filter, channel)) return;
    }
    load_strided(filter, layout.taps, channel);
  }

  // Only where `packs`. False for a dtype or a width that it doesn't serve.
  template <typename T, int kWidth = kTaps>
  CONV_DEVICE bool try_load_vectorized(const Filter& filter, int64_t channel) {
    if constexpr (kWidth < 2 || kWidth < kTaps - 2 || kTaps > 9) {
      return false;
    } else if (filter.width != kWidth || filter.weight.dtype != kDTypeOf<T>) {
      return try_load_vectorized<T, kWidth - 1>(filter, channel);
    } else if constexpr (kWidth * kChannels * sizeof(T) % 4 != 0) {
      return false;
    } else {
      load_vectorized<T, kWidth>(filter, channel);
      return true;
    }
  }

  // Only where `packs`, and the filter has this dtype and width.
  template <typename T, int kWidth = kTaps>
  CONV_DEVICE void load_vectorized(const Filter& filter, int64_t channel) {
    const auto weight = Vec<T, kWidth * kChannels>::load(static_cast<const T*>(filter.weight.data) +
                                                         channel * kWidth);
    Vec<T, kChannels> bias = {};
    if (filter.bias) bias = bias.load(static_cast<const T*>(filter.bias.data) + channel);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      biases[c] = bias[c];
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag)
        weights[lag][c] = lag < kWidth ? weight[(c + 1) * kWidth - 1 - lag] : 0.0f;
    }
  }

  // Many channels are loaded in turn, or this rare way would set the kernel's count of registers.
  // Each enters last and moves the others down.
  CONV_DEVICE void load_strided(const Filter& filter, TapMask taps, int64_t channel) {
    constexpr int kTogether = kChannels > 2 ? 1 : kChannels;
#pragma unroll kTogether
    for (int loaded = 0; loaded < kChannels; ++loaded, ++channel) {
      DynamicElement bias, weight[kTaps];
      if (filter.bias) bias = DynamicElement::load(filter.bias, filter.bias.offset(0, channel, 0));
      int64_t offset = filter.weight.offset(0, channel, filter.width);
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag) {
        // A tap that doesn't count repeats the last, which keeps branches from between the loads.
        offset -= counts(taps, lag) ? filter.weight.time_stride : 0;
        weight[lag] = DynamicElement::load(filter.weight, offset);
      }
      append(biases, bias.value(filter.bias.dtype));
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag)
        append(weights[lag], weight[lag].value(filter.weight.dtype));
    }
  }

  static CONV_DEVICE void append(float (&values)[kChannels], float value) {
#pragma unroll
    for (int c = 1; c < kChannels; ++c) values[c - 1] = values[c];
    values[kChannels - 1] = value;
  }
};

}  // namespace causal_conv1d::gpu
