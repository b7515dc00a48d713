// A piece of a tensor as float32, whatever its dtype and strides.
#pragma once

#include "transpose.h"

namespace causal_conv1d::cpu::CONV_LEVEL {

// A tile is a set of tracks. A track holds `group` channels, position after position: one channel
// where vectors run along time, or a vector of them. Either way the next position is a fixed number
// of floats further on, so the same arithmetic serves both layouts.
struct Tile {
  float* data;  // position 0 of the first track
  int pitch;    // floats from one track to the next
  int group;
  int64_t first_channel;
  int channels;

  int tracks() const { return group == 1 ? channels : (channels + kLanes - 1) / kLanes; }
  float* track(int index) const { return data + index * pitch; }

  Tile from(int64_t position) const {
    return {data + position * group, pitch, group, first_channel, channels};
  }
};

enum class Direction { kLoad, kStore };

// Moves one vector, of which `count` elements exist in the tensor. A load zeroes the others.
template <Direction kDirection, typename T>
inline void move_strided(float* floats, T* elements, int64_t stride, int count) {
  T packed[kLanes] = {};
  if constexpr (kDirection == Direction::kLoad) {
    for (int lane = 0; lane < count; ++lane) packed[lane] = elements[lane * stride];
    write(floats, widen(packed));
  } else {
    narrow(packed, read(floats));
    for (int lane = 0; lane < count; ++lane) elements[lane * stride] = packed[lane];
  }
}

// Moves `count` elements, to or from vectors that lie `step` floats apart.
template <Direction kDirection, typename T>
inline void move_line(float* floats, int step, T* elements, int64_t stride, int count) {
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
inline void move_dense(Tile tile, T* elements) {
  for (int track = 0; track < tile.channels / kLanes; ++track, elements += kColumns * kLanes) {
    float* floats = tile.track(track);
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

// Writes a vector of elements, taken in fours that lie `stride` apart. It is put together in a
// register, as a load would stall on several narrower stores.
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

// As `move_dense`, for channels that lie apart, four positions at a time. The last four may overlap
// others.
template <Direction kDirection, typename T>
void move_in_fours(Tile tile, T* elements, int64_t channel_stride, int count) {
  constexpr int kFour = kMaxDenseColumns;
  for (int track = 0; track < tile.channels / kLanes;
       ++track, elements += kLanes * channel_stride) {
    for (int next = 0; next < count; next += kFour) {
      const int position = std::min(next, count - kFour);
      const Tile four = {tile.from(position).track(track), 0, kLanes, 0, kLanes};
      T packed[kLanes * kFour];
      for (int lane = 0; kDirection == Direction::kLoad && lane < kLanes; lane += kLanes / kFour) {
        gather_fours(packed + lane * kFour, elements + lane * channel_stride + position,
                     channel_stride);
      }
      move_dense<kDirection, kFour>(four, packed);
      for (int lane = 0; kDirection == Direction::kStore && lane < kLanes; ++lane) {
        std::memcpy(elements + lane * channel_stride + position, packed + lane * kFour,
                    kFour * sizeof(T));
      }
    }
  }
}

// Moves the full tracks of a tensor whose positions are contiguous. False if there is no quick way.
template <Direction kDirection, typename T>
bool move_transposing(Tile tile, T* elements, int64_t channel_stride, int count) {
  const auto dense = [&](auto columns) { move_dense<kDirection, columns>(tile, elements); };
  if (channel_stride == count && with_few_columns(count, dense)) return true;
  if (count < kMaxDenseColumns) return false;
  move_in_fours<kDirection>(tile, elements, channel_stride, count);
  return true;
}

template <Direction kDirection, typename T>
void move_elements(Tile tile, T* elements, int64_t channel_stride, int64_t time_stride, int count) {
  if (tile.group == 1) {
    for (int channel = 0; channel < tile.channels; ++channel) {
      move_line<kDirection>(tile.track(channel), kLanes, elements + channel * channel_stride,
                            time_stride, count);
    }
    return;
  }
  if (time_stride == 1 && channel_stride != 1) {
    const int tracks = move_transposing<kDirection>(tile, elements, channel_stride, count)
                           ? tile.channels / kLanes
                           : 0;
    elements += tracks * kLanes * channel_stride;
    tile.data = tile.track(tracks);
    tile.channels -= tracks * kLanes;
  }
  for (int position = 0; position < count; ++position) {
    move_line<kDirection>(tile.data + position * kLanes, tile.pitch,
                          elements + position * time_stride, channel_stride, tile.channels);
  }
}

template <Direction kDirection>
void move(const Tile& tile, const View& view, int64_t row, int64_t time, int count) {
  if (count <= 0) return;
  with_element_type(view.dtype, [&](auto element) {
    move_elements<kDirection>(tile, view.at<decltype(element)>(row, tile.first_channel, time),
                              view.channel_stride, view.time_stride, count);
  });
}

// These three act on the first `count` positions. `load` and `clear` zero the rest of their last
// vector too, so a tile is filled from left to right.
inline void load(const Tile& tile, const View& view, int64_t row, int64_t time, int count) {
  move<Direction::kLoad>(tile, view, row, time, count);
}

inline void store(const Tile& tile, const View& view, int64_t row, int64_t time, int count) {
  move<Direction::kStore>(tile, view, row, time, count);
}

inline void clear(Tile tile, int count) {
  for (int at = 0; at < count * tile.group; at += kLanes) {
    for (int track = 0; track < tile.tracks(); ++track) write(tile.track(track) + at, Vector{});
  }
}

}  // namespace causal_conv1d::cpu::CONV_LEVEL
