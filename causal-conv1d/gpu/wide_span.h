// A span with its neighbouring elements, loaded in the widest accesses that its address allows.
#pragma once

#include "span.h"

namespace causal_conv1d::gpu {

// A span with kBefore elements before it and kAfter after.
template <typename T, int kBefore, int kAfter>
struct WideSpan {
  Packed<T, kBefore ? kBefore : 1> before;
  Packed<T, kSpan<T>> middle;
  Packed<T, kAfter ? kAfter : 1> after;
  uint32_t last_word;  // where the words begin one element early

  CONV_DEVICE float operator()(int i) const {
    return i < 0 ? before[kBefore + i] : i < kSpan<T> ? middle[i] : after[i - kSpan<T>];
  }

  // `source` is aligned.
  CONV_DEVICE void load(const T* source) {
    middle = middle.load(source);
    if constexpr (kBefore > 0) before = before.load(source - kBefore);
    if constexpr (kAfter > 0) after = after.load(source + kSpan<T>);
  }

  // Reads the whole words that hold the elements. It `is_shifted` where `source` is in mid-word.
  CONV_DEVICE void load_words(const T* source, bool is_shifted) {
    const char* first = reinterpret_cast<const char*>(source - kBefore - is_shifted);
#pragma unroll
    for (int i = 0; i <= kWords; ++i) {
      if (i < kWords || is_shifted)
        word(i) = Packed<float, 1>::load(first + i * sizeof(uint32_t)).words[0];
    }
  }

  CONV_DEVICE void unshift() {
#pragma unroll
    for (int i = 0; i < kWords; ++i) word(i) = word(i) >> 16 | word(i + 1) << 16;
  }

  CONV_DEVICE void gather(const T* source, int64_t stride, SpanBounds bounds) {
    Packed<T, 1> elements[kBefore + kSpan<T> + kAfter] = {};
    const uint32_t inside = bounds.inside(-kBefore);
    source -= kBefore * stride;
#pragma unroll
    for (int i = 0; i < kBefore + kSpan<T> + kAfter; ++i, source += stride) {
      if (inside >> i & 1) elements[i] = Packed<T, 1>::load(source);
    }
    // In the order of `load`, or clang joins the two through a pointer and keeps spans in memory.
    middle = middle.join(elements + kBefore);
    if constexpr (kBefore > 0) before = before.join(elements);
    if constexpr (kAfter > 0) after = after.join(elements + kBefore + kSpan<T>);
  }

 private:
  static constexpr int kMiddleWord = kBefore * sizeof(T) / 4,
                       kAfterWord = kMiddleWord + kWidestAccess / 4,
                       kWords = kAfterWord + kAfter * sizeof(T) / 4;

  CONV_DEVICE uint32_t& word(int i) {
    return i < kMiddleWord  ? before.words[i]
           : i < kAfterWord ? middle.words[i - kMiddleWord]
           : i < kWords     ? after.words[i - kAfterWord]
                            : last_word;
  }
};

}  // namespace causal_conv1d::gpu
