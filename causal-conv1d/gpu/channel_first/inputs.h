// Loads the inputs that a vector of outputs needs, for the forward and the backward.
#pragma once

#include "plan.h"
#include "vec_math.h"

namespace causal_conv1d::gpu {

// How many vectors a filter's history can reach into.
template <typename T, int kTaps>
constexpr int kHaloVecs = ceil_div(kTaps - 1, kVecSize<T>);

// A vector of `x`, and as much of the vectors before it as the filter can reach.
template <typename T, int kTaps>
struct VecWithHistory {
  static constexpr int kBefore = kHaloVecs<T, kTaps>;
  static constexpr int kEach = kTaps < kVecSize<T> ? kTaps : kVecSize<T>;  // the end of each

  Vec<T, kVecSize<T>> own;
  Vec<T, kEach> before[kBefore];

  // `source(n)` is the vector n before this one. The sequence starts `begin` elements into this
  // one, and those that lie wholly before that are left as they are.
  template <typename Source>
  CONV_DEVICE void load(int begin, Source source) {
    own = own.load(source(0));
#pragma unroll
    for (int n = 0; n < kBefore; ++n) {
      if (begin < -n * kVecSize<T>) before[n] = before[n].load(source(n + 1) + kVecSize<T> - kEach);
    }
  }

  // Call it where the inputs are first needed. The filter reaches only half of the oldest word. A
  // compiler would extract that half right after its load, and so stall before the next load.
  CONV_DEVICE void delay_unpacking() {
    if constexpr (sizeof(T) == 2) {
      static_assert(kTaps % 2 == 0);
      uint32_t& oldest = before[kBefore - 1].words[(kBefore * kEach - kTaps) / 2];
      oldest = std::is_same_v<T, Half> ? opaque(oldest & 0xffff0000u) : pinned(oldest);
    }
  }

  // A negative `i` is in the history.
  CONV_DEVICE float operator[](int i) const {
    return i >= 0 ? own[i] : before[(-1 - i) / kEach][(i + kBefore * kEach) % kEach];
  }
};

// The inputs of the vector that starts at token `first`. Where it `is_early`, some lie before the
// sequence, and become its initial state or 0.
template <Path kPath, template <typename, int> typename Loaded, typename T, int kTaps>
CONV_DEVICE auto inputs_of(const Loaded<T, kTaps>& loaded, const Conv& conv, int64_t batch,
                           int64_t channel, int first, bool is_early) {
  VecInputs<T, kTaps> inputs(loaded);
  if (!is_early) return inputs;
  if (kPath != Path::kFast && conv.states.values) {
    inputs.insert_state(conv, sequence_at(conv, batch), channel, -first);
  } else if (first % kVecSize<T> != 0) {  // otherwise they were never loaded
    inputs.clear_before(-first);
  }
  return inputs;
}

template <Path kPath, typename Filter>
CONV_DEVICE void load_filter(Filter& filter, const Conv& conv, const FilterLayout& layout,
                             int64_t channel) {
  if (channel < conv.channels) filter.load(conv.filter, layout, channel);
  if constexpr (kPath == Path::kFast) filter.taps = ~TapMask{0};  // a constant drops the tests
}

}  // namespace causal_conv1d::gpu
