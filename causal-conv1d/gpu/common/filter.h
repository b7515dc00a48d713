// A thread's filter, held in registers and indexed by lag: 0 is the tap of the newest input.
//
// A tap whose bit in the TapMask is clear is skipped, never multiplied by zero, so no NaN leaks
// through. That also lets one kernel serve every narrower filter, and a dilated one as a wider
// filter with holes.
#pragma once

#include "../device.h"
#include "simd.h"
#include "vec.h"

namespace causal_conv1d::gpu {

CONV_DEVICE bool has_tap(TapMask taps, int lag) { return taps >> lag & 1; }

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

// The same for a kernel that lacks kOtherActivation. kIsLoop adds a second test. Without it nvcc
// hoists what two loops share above the branch, and spills. With it, straight code spills.
template <bool kIsLoop = false, typename Body>
CONV_FLATTEN CONV_DEVICE void with_silu_or_identity(Activation activation, Body body) {
  if (activation == Activation::kSilu) {
    body(Activation::kSilu);
  } else if (!kIsLoop || kBuiltForAmd || activation == Activation::kIdentity) {
    body(Activation::kIdentity);
  }
}

// That around a long loop. With an if-else, AMD's compiler would keep a copy of the loop's initial
// registers alive for the second branch. Separate tests of an opaque value let both use the same.
template <bool kLetsNvccHoist = false, typename Body>
CONV_FLATTEN CONV_DEVICE void loop_with_silu_or_identity(Activation activation, Body body) {
  if constexpr (kBuiltForAmd) {
    const int code = static_cast<int>(activation);
    if (pinned(code) == static_cast<int>(Activation::kIdentity)) body(Activation::kIdentity);
    if (pinned(code) == static_cast<int>(Activation::kSilu)) body(Activation::kSilu);
  } else {
    with_silu_or_identity<!kLetsNvccHoist>(activation, body);
  }
}

// A filter as it lies in memory. `load` issues the loads, and unpacking it stalls on them.
template <typename T, int kWidth, int kChannels>
struct RawFilter {
  Vec<T, kWidth * kChannels> weight;
  Vec<T, kChannels> bias;

  static CONV_DEVICE RawFilter load(const void* weight, const void* bias, int64_t channel) {
    RawFilter raw = {};
    raw.weight = raw.weight.load(static_cast<const T*>(weight) + channel * kWidth);
    if (bias) raw.bias = raw.bias.load(static_cast<const T*>(bias) + channel);
    return raw;
  }
};

template <int kTaps, int kChannels>
struct FilterRegisters {
  float weights[kTaps][kChannels];
  float biases[kChannels];

  // Most filters have the dtype T of `x`, or are float32 under autocast.
  template <typename T>
  CONV_DEVICE void load(const Filter& filter, const FilterLayout& layout, int64_t channel) {
    const bool is_loaded =
        layout.vectorizes && (try_load_vectorized<T>(filter, channel) ||
                              (sizeof(T) < 4 && try_load_vectorized<float>(filter, channel)));
    if (!is_loaded) load_strided(filter, layout.taps, channel);
    pair_up();
  }

  // Needs `layout.vectorizes`, and all the taps in one of those types.
  template <typename T>
  CONV_DEVICE void load_exact(const Filter& filter, int64_t channel) {
    // In the other order, a Radeon waits for `x` before it loads a 16-bit filter.
    if (sizeof(T) < 4 && filter.weight.dtype == DType::kFloat32) {
      load_vectorized<float>(filter, channel);
    } else {
      load_vectorized<T>(filter, channel);
    }
    pair_up();
  }

  // Where weights come from one of several branches, ptxas keeps them in unpaired registers, and
  // moves them for each use. An instruction on the pair settles that. For single floats it is free.
  CONV_DEVICE void pair_up() {
    using Channels = Simd<kChannels>;
#pragma unroll
    for (int c = 0; c < kChannels; c += Channels::kFloats) {
      Channels::set(biases, c, Channels::get(biases, c) * 1.0f);
#pragma unroll
      for (auto& tap : weights) Channels::set(tap, c, Channels::get(tap, c) * 1.0f);
    }
  }

  // Needs `layout.vectorizes`. Serves a filter of type T that lacks at most two of the taps.
  template <typename T, int kWidth = kTaps>
  CONV_DEVICE bool try_load_vectorized(const Filter& filter, int64_t channel) {
    if constexpr (kWidth < 2 || kWidth < kTaps - 2) {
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

  // Needs `layout.vectorizes`, and a filter of this type and width.
  template <typename T, int kWidth = kTaps>
  CONV_DEVICE void load_vectorized(const Filter& filter, int64_t channel) {
    unpack(RawFilter<T, kWidth, kChannels>::load(filter.weight.data, filter.bias.data, channel));
  }

  template <typename T, int kWidth>
  CONV_DEVICE void unpack(const RawFilter<T, kWidth, kChannels>& raw) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      biases[c] = raw.bias[c];
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag)
        weights[lag][c] = lag < kWidth ? raw.weight[(c + 1) * kWidth - 1 - lag] : 0.0f;
    }
  }

  // Forces the conversion to float here. nvcc would otherwise keep bfloat16 and float copies live.
  CONV_DEVICE void hold_unpacked() {
    const auto hold = [](float (&values)[kChannels]) {
#pragma unroll
      for (float& value : values) value = __uint_as_float(opaque(__float_as_uint(value)));
    };
    hold(biases);
#pragma unroll
    for (auto& tap : weights) hold(tap);
  }

  // Any strides and dtypes. Above two channels the loop stays rolled, or this rare path would set
  // the kernel's register count. A rolled loop can't index registers, so `append` shifts each
  // channel in from the end.
  CONV_DEVICE void load_strided(const Filter& filter, TapMask taps, int64_t channel) {
    constexpr int kTogether = kChannels > 2 ? 1 : kChannels;
#pragma unroll kTogether
    for (int loaded = 0; loaded < kChannels; ++loaded, ++channel) {
      DynamicElement bias, weight[kTaps];
      if (filter.bias) bias = DynamicElement::load(filter.bias, filter.bias.offset(0, channel, 0));
      int64_t offset = filter.weight.offset(0, channel, filter.width);
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag) {
        // A missing tap loads its neighbour again, so that no branch comes between the loads.
        offset -= has_tap(taps, lag) ? filter.weight.time_stride : 0;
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
