// What the channel-first forward and backward share.
#pragma once

#include "../common/dispatch.h"
#include "../kernels.h"
#include "vec_math.h"

namespace causal_conv1d::gpu {

// Instructions limit these kernels, so a call pays only for the options that it has.
enum class Form {
  kPlain,     // every tap, and no states
  kUnmasked,  // any filter and states
  kMasked,    // packed sequences too, with no dilation
};

// How many spans a filter's history can reach into.
template <typename T, int kTaps>
constexpr int kHaloVecs = ceil_div(kTaps - 1, kVecSize<T>);

// The most that any row has.
inline int64_t vecs_per_sequence(const Conv& conv) {
  const int span = kWidestAccess / size_of(conv.x.dtype);
  return ceil_div(conv.length + (vectorizes_time(conv.x, span) ? 0 : span - 1), span);
}

// A span of `x`, and as much of the spans before it as the filter can reach.
template <typename T, int kTaps>
struct VecWithHistory {
  static constexpr int kBefore = kHaloVecs<T, kTaps>,
                       kEach = kTaps < kVecSize<T> ? kTaps : kVecSize<T>;

  Vec<T, kVecSize<T>> span;
  Vec<T, kEach> before[kBefore];

  // `source(n)` is the span n before this one. Those wholly before `begin` are left as they are.
  template <typename Source>
  CONV_DEVICE void load(int begin, Source source) {
    span = span.load(source(0));
#pragma unroll
    for (int n = 0; n < kBefore; ++n) {
      if (begin < -n * kVecSize<T>) before[n] = before[n].load(source(n + 1) + kVecSize<T> - kEach);
    }
  }

  // Call it where the inputs are first needed. The filter reaches only half of the oldest word, and
  // ptxas would cut that float16 out beside its load, so that each load waited for the one before.
  CONV_DEVICE void clear_unreached() {
    if constexpr (std::is_same_v<T, Half>) {
      static_assert(kTaps % 2 == 0);
      uint32_t& oldest = before[kBefore - 1].words[(kBefore * kEach - kTaps) / 2];
      oldest = opaque(oldest & 0xffff0000u);
    }
  }

  CONV_DEVICE float operator()(int i) const {
    return i >= 0 ? span[i] : before[(-1 - i) / kEach][(i + kBefore * kEach) % kEach];
  }
};

// The inputs of the span at position `first`. Where it `is_early`, some lie before the row, and are
// the state or 0.
template <Form kForm, typename T, int kTaps>
CONV_DEVICE auto inputs_of(const VecWithHistory<T, kTaps>& loaded, const Conv& conv, int64_t row,
                           int64_t channel, int first, bool is_early) {
  VecInputs<T, kTaps, kVecSize<T>> inputs(loaded);
  if (!is_early) return inputs;
  if (kForm != Form::kPlain && conv.states.values) {
    inputs.insert_state(conv, sequence_at(conv, row), channel, -first);
  } else if (first % kVecSize<T> != 0) {
    inputs.clear_before(-first);
  }
  return inputs;
}

template <Form kForm, typename Filter>
CONV_DEVICE void load_filter(Filter& filter, const Conv& conv, const FilterLayout& layout,
                             int64_t channel) {
  if (channel < conv.channels) filter.load(conv.filter, layout, channel);
  if constexpr (kForm == Form::kPlain) filter.taps = ~TapMask{0};
}

// Calls `body(type, taps, form)`.
template <typename Body>
void with_span_shape(const Conv& conv, Body body) {
  with_type(conv.x.dtype, [&](auto type) {
    const int lags = conv.filter.history() + 1;
    if (is_varlen(conv)) {
      with_at_least<4, kMaxWindow>(lags,
                                   [&](auto taps) { body(type, taps, Constant<Form::kMasked>{}); });
    } else if (lags == 4 && conv.filter.width == 4 && !conv.states.values) {
      body(type, Constant<4>{}, Constant<Form::kPlain>{});
    } else {
      with_at_least<4, 8, kMaxLags>(
          lags, [&](auto taps) { body(type, taps, Constant<Form::kUnmasked>{}); });
    }
  });
}

}  // namespace causal_conv1d::gpu
