// Decode's fast path. A call owns one token of one block of channels, with vectors across channels.
// It reads a state of 2 to 4 columns straight into registers, without staging it.
#pragma once

#include "tile.h"

namespace causal_conv1d::cpu::CONV_ISA {

// Replaces the token's inputs by their outputs before the activation, rounded as `convolve` does.
// The state is a contiguous (channel, column) matrix if `kMatrix`, and else contiguous across
// channels.
template <int kColumns, bool kMatrix, typename T>
void convolve_decode(FloatTile token, FloatTile filter, int width, const T* state,
                     int64_t column_stride, int64_t bytes_ahead) {
  const int unused = kColumns + 1 - width;
  for (int group = 0; group < token.channels / kLanes; ++group) {
    Vector inputs[kColumns + 1];
    if constexpr (kMatrix) widen_columns<kColumns>(state, inputs);
    for (int column = 0; column < kColumns; ++column) {
      const T* elements = state + column * (kMatrix ? kLanes : column_stride);
      fetch(reinterpret_cast<uintptr_t>(elements) + bytes_ahead);
      if constexpr (!kMatrix) inputs[column] = widen(elements);
    }
    inputs[kColumns] = read(token.group(group));

    const float* weights = filter.group(group);
    Vector sum = read(weights + width * kLanes);
    for (int column = 0; column <= kColumns; ++column) {
      if (column < unused) continue;
      sum = multiply_add(read(weights + (column - unused) * kLanes), inputs[column], sum);
    }
    write(token.group(group), sum);
    state += kMatrix ? kColumns * kLanes : kLanes;
  }
}

// Drops a state's `count` oldest columns with memmove, and leaves its last `count` for the caller
// to fill. Returns false, having done nothing, if the strides don't allow it.
inline bool shift_columns(const FloatTile& block, const View& states, int64_t slot, int64_t columns,
                          int64_t count) {
  const int size = size_of(states.dtype);
  char* first =
      static_cast<char*>(states.data) + states.offset(slot, block.first_channel, 0) * size;
  if (is_contiguous_matrix(states, columns)) {
    std::memmove(first, first + count * size, (block.channels * columns - count) * size);
    return true;
  }
  if (states.channel_stride != 1) return false;
  const int64_t pitch = states.time_stride * size;
  for (int64_t column = count; column < columns; ++column, first += pitch) {
    std::memmove(first, first + count * pitch, block.channels * size);
  }
  return true;
}

}  // namespace causal_conv1d::cpu::CONV_ISA
