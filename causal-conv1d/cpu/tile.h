// Loads a tile of a tensor as float32 and stores it back, whatever the dtype and strides.
#pragma once

#include "transpose.h"

namespace causal_conv1d::cpu::CONV_ISA {

// A tile's values, as groups of channels. A group is one channel where vectors run along time, or
// else one vector of channels. Its tokens are consecutive, `group_channels` floats apart, so the
// same arithmetic serves both layouts.
struct FloatTile {
  float* data;  // token 0 of the first group
  int pitch;    // floats from one group to the next
  int group_channels;
  int64_t first_channel;
  int channels;

  int groups() const { return group_channels == 1 ? channels : (channels + kLanes - 1) / kLanes; }
  float* group(int index) const { return data + index * pitch; }

  FloatTile from(int64_t token) const {
    return {data + token * group_channels, pitch, group_channels, first_channel, channels};
  }
};

enum class Direction { kLoad, kStore };

// Moves one vector, of which `count` elements exist in the tensor. A load zeroes the others.
template <Direction kDirection, typename T>
inline void move_strided(float* floats, T* elements, int64_t stride, int count) {
  T contiguous[kLanes] = {};
  if constexpr (kDirection == Direction::kLoad) {
    for (int lane = 0; lane < count; ++lane) contiguous[lane] = elements[lane * stride];
    write(floats, widen(contiguous));
  } else {
    narrow(contiguous, read(floats));
    for (int lane = 0; lane < count; ++lane) elements[lane * stride] = contiguous[lane];
  }
}

// Moves `count` elements, to or from vectors that lie `step` floats apart.
template <Direction kDirection, typename T>
inline void move_run(float* floats, int step, T* elements, int64_t stride, int count) {
  int done = 0;
  if (stride == 1) {
    for (; done + kLanes <= count; done += kLanes, floats += step) {
      if constexpr (kDirection == Direction::kLoad) {
        write(floats, widen(elements + done));
      } else {
        narrow(elements + done, read(floats));
      }
    }
  }
  for (; done + kLanes <= count; done += kLanes, floats += step) {
    move_strided<kDirection>(floats, elements + done * stride, stride, kLanes);
  }
  if (done < count) {
    move_strided<kDirection>(floats, elements + done * stride, stride, count - done);
  }
}

// Moves a contiguous (channel, column) matrix: a filter, or the state of a decode step.
template <Direction kDirection, int kColumns, typename T>
inline void move_matrix(FloatTile tile, T* elements) {
  for (int group = 0; group < tile.channels / kLanes; ++group, elements += kColumns * kLanes) {
    float* floats = tile.group(group);
    Vector columns[kColumns];
    if constexpr (kDirection == Direction::kLoad) {
      widen_columns<kColumns>(elements, columns);
      for (int at = 0; at < kColumns; ++at) write(floats + at * kLanes, columns[at]);
    } else {
      for (int at = 0; at < kColumns; ++at) columns[at] = read(floats + at * kLanes);
      narrow_columns<kColumns>(elements, columns);
    }
  }
}

// Gathers one vector from runs of four elements that lie `stride` apart. It is assembled in a
// register, since a wide load of several narrow stores would miss store forwarding and stall.
template <typename T>
inline void gather_fours(T* target, const T* source, int64_t stride) {
  constexpr int kInPiece = sizeof(uint64_t) / sizeof(T);
  using Wide = uint64_t __attribute__((vector_size(4 * kLanes)));
  using Narrow = uint64_t __attribute__((vector_size(2 * kLanes)));
  std::conditional_t<sizeof(T) == 4, Wide, Narrow> pieces = {};
  for (int at = 0; at < kLanes; at += kInPiece) {
    pieces[at / kInPiece] = read<uint64_t>(source + at / 4 * stride + at % 4);
  }
  write(target, pieces);
}

// As `move_matrix`, for any channel stride, four tokens at a time. If `count` is no multiple of
// four, the last four overlap the ones before.
template <Direction kDirection, typename T>
void move_in_fours(FloatTile tile, T* elements, int64_t channel_stride, int count) {
  constexpr int kFour = kMaxTransposedColumns;
  for (int group = 0; group < tile.channels / kLanes;
       ++group, elements += kLanes * channel_stride) {
    for (int next = 0; next < count; next += kFour) {
      const int token = std::min(next, count - kFour);
      const FloatTile four = {tile.from(token).group(group), 0, kLanes, 0, kLanes};
      T contiguous[kLanes * kFour];
      for (int lane = 0; kDirection == Direction::kLoad && lane < kLanes; lane += kLanes / kFour) {
        gather_fours(contiguous + lane * kFour, elements + lane * channel_stride + token,
                     channel_stride);
      }
      move_matrix<kDirection, kFour>(four, contiguous);
      for (int lane = 0; kDirection == Direction::kStore && lane < kLanes; ++lane) {
        std::memcpy(elements + lane * channel_stride + token, contiguous + lane * kFour,
                    kFour * sizeof(T));
      }
    }
  }
}

// Moves the whole groups of a channel-first tensor, transposing in registers. Returns false, having
// done nothing, if there are too few tokens for that.
template <Direction kDirection, typename T>
bool move_transposing(FloatTile tile, T* elements, int64_t channel_stride, int count) {
  const auto as_matrix = [&](auto columns) { move_matrix<kDirection, columns>(tile, elements); };
  if (channel_stride == count && with_few_columns(count, as_matrix)) return true;
  if (count < kMaxTransposedColumns) return false;
  move_in_fours<kDirection>(tile, elements, channel_stride, count);
  return true;
}

template <Direction kDirection, typename T>
void move_elements(FloatTile tile, T* elements, int64_t channel_stride, int64_t time_stride,
                   int count) {
  if (tile.group_channels == 1) {
    for (int channel = 0; channel < tile.channels; ++channel) {
      move_run<kDirection>(tile.group(channel), kLanes, elements + channel * channel_stride,
                           time_stride, count);
    }
    return;
  }
  if (time_stride == 1 && channel_stride != 1) {
    const int groups = move_transposing<kDirection>(tile, elements, channel_stride, count)
                           ? tile.channels / kLanes
                           : 0;
    elements += groups * kLanes * channel_stride;
    tile.data = tile.group(groups);
    tile.channels -= groups * kLanes;
  }
  for (int token = 0; token < count; ++token) {
    move_run<kDirection>(tile.data + token * kLanes, tile.pitch, elements + token * time_stride,
                         channel_stride, tile.channels);
  }
}

template <Direction kDirection>
void move(const FloatTile& tile, const View& view, int64_t batch, int64_t token, int count) {
  if (count <= 0) return;
  with_element_type(view.dtype, [&](auto element) {
    move_elements<kDirection>(tile, view.at<decltype(element)>(batch, tile.first_channel, token),
                              view.channel_stride, view.time_stride, count);
  });
}

// These three act on the first `count` tokens. `load` and `clear` also zero the rest of their last
// vector, so fill a tile in the order of its tokens.
constexpr auto& load = move<Direction::kLoad>;
constexpr auto& store = move<Direction::kStore>;

inline void clear(FloatTile tile, int count) {
  for (int at = 0; at < count * tile.group_channels; at += kLanes) {
    for (int group = 0; group < tile.groups(); ++group) write(tile.group(group) + at, Vector{});
  }
}

}  // namespace causal_conv1d::cpu::CONV_ISA
