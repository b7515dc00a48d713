// A short state held in registers, so that it moves once each way in wide accesses.
#pragma once

#include "../../sequence.h"
#include "../common/vec.h"

namespace causal_conv1d::gpu {

constexpr int kPair = 2;        // the fewest channels for each thread
constexpr int kTokenBatch = 4;  // loads of `x` in flight

// A few channels' columns in the state's own type, so that those which stay keep their bits.
template <typename T, int kColumns, int kChannels>
struct RegisterState {
  using Column = Vec<T, kChannels>;
  using Whole = Vec<T, kColumns * kChannels>;
  static constexpr int kWords = Column::kBytes / 4;

  Column columns[kColumns];

  // The state as it lies in memory. `pitch` is 0 where a channel's columns are neighbours.
  static CONV_DEVICE Whole load(const T* source, int64_t pitch) {
    if (pitch == 0) return Whole::load(source);
    Whole whole;
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      memcpy(&whole.words[j * kWords], Column::load(source + j * pitch).words, Column::kBytes);
    return whole;
  }

  CONV_DEVICE RegisterState(const Whole& whole, int64_t pitch) {
    memcpy(columns, &whole, sizeof(whole));
    if (pitch != 0) return;
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      Vec<T, 1> elements[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) elements[c] = whole.element(c * kColumns + j);
      columns[j] = Column::join(elements);
    }
  }

  CONV_DEVICE void store(T* target, int64_t pitch) const {
    if (pitch == 0) {
      Vec<T, 1> elements[kColumns * kChannels];
#pragma unroll
      for (int i = 0; i < kColumns * kChannels; ++i)
        elements[i] = columns[i % kColumns].element(i / kColumns);
      Whole::join(elements).store(target);
    } else {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) columns[j].store(target + j * pitch);
    }
  }

  // Moves each column `count` places toward the first, around the end. It goes by powers of two,
  // as an index known only at run time would move the columns out of registers.
  CONV_DEVICE void rotate(int count) {
#pragma unroll
    for (int places = 1; places < kColumns; places *= 2) {
      const RegisterState old = *this;
#pragma unroll
      for (int i = 0; i < kColumns * kWords; ++i) {
        const int j = i / kWords, word = i % kWords;
        const uint32_t moved = old.columns[(j + places) % kColumns].words[word],
                       kept = old.columns[j].words[word];
        columns[j].words[word] = count & places ? moved : kept;
      }
    }
  }

  // A ring is rotated into a shifting state by this many places, and back after.
  static CONV_DEVICE int oldest_column(int64_t ring_position) {
    return static_cast<int>(floor_modulo(ring_position, kColumns));
  }
  CONV_DEVICE void rotate_back(int count) { rotate((kColumns - count % kColumns) % kColumns); }

  template <typename Token>
  CONV_DEVICE void push(const Token& token) {
    rotate(1);
    if constexpr (std::is_same_v<Token, Column>) {
      columns[kColumns - 1] = token;
    } else {
#pragma unroll
      for (int c = 0; c < kChannels; ++c)
        columns[kColumns - 1].words[c] = __float_as_uint(token[c]);
    }
  }
};

// Whether each thread's share of the state is a few aligned accesses.
inline bool vectorizes_state(const Conv& conv, int channels) {
  const View& state = conv.states.values;
  const int columns = static_cast<int>(conv.states.columns), size = size_of(state.dtype);
  if (conv.channels % channels != 0) return false;
  if (state.channel_stride == 1) return vectorizes_channels(state, channels);
  const int alignment = access_bytes(columns * channels * size);
  return has_contiguous_channels(state, columns) && is_aligned(state.data, alignment) &&
         state.batch_stride * size % alignment == 0;
}

}  // namespace causal_conv1d::gpu
