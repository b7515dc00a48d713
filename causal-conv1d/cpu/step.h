// A decode step straight from a short state: one token, with vectors across channels.
#pragma once

#include "tile.h"

namespace causal_conv1d::cpu::CONV_LEVEL {

// Replaces the token's inputs, which are contiguous in `token`, by their sums: the same steps in
// the same order as `convolve`. The state is either a contiguous matrix or contiguous across
// channels.
template <int kColumns, bool kDense, typename T>
void convolve_step(Tile token, Tile filter, int width, const T* state, int64_t column_stride,
                   int64_t bytes_ahead) {
  const int unused = kColumns + 1 - width;
  for (int track = 0; track < token.channels / kLanes; ++track) {
    Vector window[kColumns + 1];
    if constexpr (kDense) widen_columns<kColumns>(state, window);
    for (int column = 0; column < kColumns; ++column) {
      const T* elements = state + column * (kDense ? kLanes : column_stride);
      fetch(reinterpret_cast<uintptr_t>(elements) + bytes_ahead);
      if constexpr (!kDense) window[column] = widen(elements);
    }
    window[kColumns] = read(token.track(track));

    const float* weights = filter.track(track);
    Vector sum = read(weights + width * kLanes);
    for (int column = 0; column <= kColumns; ++column) {
      if (column < unused) continue;
      sum = multiply_add(read(weights + (column - unused) * kLanes), window[column], sum);
    }
    write(token.track(track), sum);
    state += kDense ? kColumns * kLanes : kLanes;
  }
}

// Moves each channel's columns `count` places toward the first, as they are, and leaves the last
// `count` unspecified. False if there is no quick way.
inline bool shift_columns(const Tile& block, const View& states, int64_t slot, int64_t columns,
                          int64_t count) {
  const int size = size_of(states.dtype);
  char* first =
      static_cast<char*>(states.data) + states.offset(slot, block.first_channel, 0) * size;
  if (is_dense(states, columns)) {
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

}  // namespace causal_conv1d::cpu::CONV_LEVEL
