// A short state held in registers, so that it moves once each way in wide accesses.
#pragma once

#include "vec.h"

namespace causal_conv1d::gpu {

// A few channels' columns, oldest first. They keep the pool's own type, and so their bits.
template <typename T, int kColumns, int kChannels, Pool kPool>
struct RegisterState {
  using Column = Vec<T, kChannels>;
  using Whole = Vec<T, kColumns * kChannels>;  // as a channel-first pool holds it

  Column columns[kColumns];

  // The first of a thread's elements in a slot.
  static CONV_DEVICE uint64_t offset_of(uint32_t channel) {
    return uint64_t{channel} * (kPool == Pool::kChannelLast ? 1 : kColumns);
  }

  RegisterState() = default;

  // Only a channel-last pool needs `column_stride`.
  CONV_DEVICE RegisterState(const T* source, int64_t column_stride) {
    if constexpr (kPool == Pool::kChannelLast) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) columns[j] = Column::load(source + j * column_stride);
    } else {
      unpack(Whole::load(source));
    }
  }

  CONV_DEVICE void unpack(const Whole& whole) {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      Vec<T, 1> elements[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) elements[c] = whole.element(c * kColumns + j);
      columns[j] = Column::join(elements);
    }
  }

  CONV_DEVICE void store(T* target, int64_t column_stride) const {
    if constexpr (kPool == Pool::kChannelLast) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) columns[j].store(target + j * column_stride);
    } else {
      Vec<T, 1> elements[kColumns * kChannels];
#pragma unroll
      for (int i = 0; i < kColumns * kChannels; ++i)
        elements[i] = columns[i % kColumns].element(i / kColumns);
      Whole::join(elements).store(target);
    }
  }

  // Moves the first `count` columns to the end. That puts a ring in order, or back.
  CONV_DEVICE void rotate(int count) {
#pragma unroll 1
    for (; count > 0; --count) push(Column(columns[0]));
  }

  // Drops the oldest column. The token has the pool's type, or is widened to a float32 pool's.
  template <typename Token>
  CONV_DEVICE void push(const Token& token) {
#pragma unroll
    for (int j = 1; j < kColumns; ++j) columns[j - 1] = columns[j];
    if constexpr (std::is_same_v<Token, Column>) {
      columns[kColumns - 1] = token;
    } else {
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        columns[kColumns - 1].words[c] = __float_as_uint(token[c]);
    }
  }
};

}  // namespace causal_conv1d::gpu
