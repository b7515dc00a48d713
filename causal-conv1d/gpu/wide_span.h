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
    source -= is_shifted;
    if (is_shifted) last_word = word_at(source + kSpan<T> + kAfter);
    middle = words_at<kSpan<T>>(source);
    if constexpr (kBefore > 0) before = words_at<kBefore>(source - kBefore);
    if constexpr (kAfter > 0) after = words_at<kAfter>(source + kSpan<T>);
  }

  CONV_DEVICE void unshift() {
    if constexpr (kBefore > 0) drop_first(before.words, middle.words[0]);
    drop_first(middle.words, kAfter > 0 ? after.words[0] : last_word);
    if constexpr (kAfter > 0) drop_first(after.words, last_word);
  }

  CONV_DEVICE void gather(const T* source, int64_t stride, SpanBounds bounds) {
    Packed<T, 1> elements[kBefore + kSpan<T> + kAfter] = {};
    const uint32_t inside = bounds.inside(-kBefore);
    source -= kBefore * stride;
#pragma unroll
    for (int i = 0; i < kBefore + kSpan<T> + kAfter; ++i, source += stride) {
      if (inside >> i & 1) elements[i] = Packed<T, 1>::load(source);
    }
    // In the order of the loads above, or clang joins them through a pointer and keeps spans in
    // memory.
    middle = middle.join(elements + kBefore);
    if constexpr (kBefore > 0) before = before.join(elements);
    if constexpr (kAfter > 0) after = after.join(elements + kBefore + kSpan<T>);
  }

 private:
  static CONV_DEVICE uint32_t word_at(const T* source) {
    return Packed<float, 1>::load(source).words[0];
  }

  template <int kCount>
  static CONV_DEVICE Packed<T, kCount> words_at(const T* source) {
    Packed<T, kCount> packed;
#pragma unroll
    for (int i = 0; i < packed.kBytes / 4; ++i)
      packed.words[i] = word_at(source + i * 4 / sizeof(T));
    return packed;
  }

  // Moves 16-bit elements down by one.
  template <int kWords>
  static CONV_DEVICE void drop_first(uint32_t (&words)[kWords], uint32_t next) {
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      words[i] = words[i] >> 16 | (i + 1 < kWords ? words[i + 1] : next) << 16;
  }
};

}  // namespace causal_conv1d::gpu
