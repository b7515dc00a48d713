// What the strides and alignment of a call's tensors allow.
#pragma once

#include "../call.h"

namespace causal_conv1d::gpu {

constexpr int kMaxVecBytes = 16;

enum class Pool {
  kChannelFirst,  // each channel's columns follow the last channel's
  kChannelLast,   // each column's channels are neighbours
};

// The widest access that divides `bytes`.
CONV_INLINE constexpr int access_bytes(int bytes) {
  return bytes % kMaxVecBytes ? bytes & -bytes : kMaxVecBytes;
}

inline bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Whether every group of `count` elements that starts at a multiple of `count` is one aligned
// access, when the groups run along the axis of stride `along` and `across` is the other stride.
inline bool vectorizes(const View& view, int count, int64_t along, int64_t across) {
  return count == 1 || (along == 1 && across % count == 0 && view.batch_stride % count == 0 &&
                        is_aligned(view.data, count * size_of(view.dtype)));
}

inline bool vectorizes_channels(const View& view, int count) {
  return vectorizes(view, count, view.channel_stride, view.time_stride);
}

inline bool vectorizes_time(const View& view, int count) {
  return vectorizes(view, count, view.time_stride, view.channel_stride);
}

// Of a view with the shape of `x`. Then no aligned vector that holds an element sticks out of it.
inline bool has_aligned_ends(const Conv& conv, const View& view) {
  const int64_t extent = view.offset(conv.batch_size - 1, conv.channels - 1, conv.length - 1) + 1;
  return is_aligned(view.data, kMaxVecBytes) && extent * size_of(view.dtype) % kMaxVecBytes == 0;
}

// Whether one channel's `columns` follow right after another's.
inline bool has_contiguous_channels(const View& view, int64_t columns) {
  return view.channel_stride == columns && (columns == 1 || view.time_stride == 1);
}

// Whether all the `columns` of each group of `channels` are a few aligned accesses in a row.
inline bool vectorizes_matrix(const View& view, int columns, int channels) {
  const int size = size_of(view.dtype), alignment = access_bytes(columns * channels * size);
  return has_contiguous_channels(view, columns) && is_aligned(view.data, alignment) &&
         view.batch_stride * size % alignment == 0;
}

// How a thread moves its channels of a slot or of a window.
enum class ColumnAccess {
  kByColumn,   // each column's channels are one vector
  kAsMatrix,   // all the columns of all its channels are one run of memory
  kByElement,  // any strides
};

inline ColumnAccess column_access(const View& view, int columns, int channels) {
  if (vectorizes_channels(view, channels)) return ColumnAccess::kByColumn;
  return vectorizes_matrix(view, columns, channels) ? ColumnAccess::kAsMatrix
                                                    : ColumnAccess::kByElement;
}

// Whether a thread can move `channels` of a state's column as it does those of a token: in one
// access, with no conversion.
inline bool moves_like_x(const Conv& conv, const View& states, int channels) {
  return states && states.dtype == conv.x.dtype && vectorizes_channels(states, channels);
}

inline bool overlaps_initial_states(const Conv& conv, const View& view) {
  const States& states = conv.states;
  const auto begin = [](const View& of) { return reinterpret_cast<intptr_t>(of.data); };
  const auto end = [&](const View& of) {
    return begin(of) + (of.offset(states.slots - 1, conv.channels - 1, states.columns - 1) + 1) *
                           size_of(of.dtype);
  };
  return states.values && begin(view) < end(states.values) && begin(states.values) < end(view);
}

inline bool is_initial_states(const Conv& conv, const View& view) {
  const View& states = conv.states.values;
  return view && view.data == states.data && view.batch_stride == states.batch_stride &&
         view.channel_stride == states.channel_stride && view.time_stride == states.time_stride;
}

// Bit `lag` is set where that tap counts. Lag 0 is the tap of the newest input.
using TapMask = uint32_t;

// How a kernel loads its filter.
struct FilterLayout {
  TapMask taps = 0;
  bool vectorizes = false;  // the weights and the bias are contiguous, aligned and of one dtype

  // `spacing` is the lag between one tap and the next.
  FilterLayout(const Filter& filter, int spacing) {
    for (int tap = 0; tap < filter.width; ++tap) taps |= TapMask{1} << tap * spacing;
    const View &weight = filter.weight, &bias = filter.bias;
    vectorizes = spacing == 1 && weight.time_stride == 1 && weight.channel_stride == filter.width &&
                 is_aligned(weight.data, kMaxVecBytes) &&
                 (!bias || (bias.dtype == weight.dtype && bias.channel_stride == 1 &&
                            is_aligned(bias.data, kMaxVecBytes)));
  }
};

}  // namespace causal_conv1d::gpu
