// What the channel-last forward and backward share.
//
// A thread owns a few neighbouring channels and walks down a strip of rows, with its window in
// registers. With dilation it takes every dilation-th row, and other threads take those between.
// A thread's share of a strip is its walk. Most of its chunks are plain: whole, and with no mask
// but the filter's own. They run unrolled, with the activation chosen once.
#pragma once

#include <initializer_list>

#include "dispatch.h"
#include "element.h"
#include "row_stream.h"
#include "tap_masks.h"
#include "timeline.h"
#include "window.h"

namespace causal_conv1d::gpu {

// Its channels are groups of channels, and its items are walks.
struct WalkGrid : ItemGrid {
  static constexpr int64_t kMostWalks = INT32_MAX;

  Timeline timeline;
  Divisor dilation;

  WalkGrid(const Conv& conv, int64_t groups, int widest_block)
      : ItemGrid(groups, widest_block), dilation(conv.filter.dilation) {}

  // Makes walks of at most `rows`. Where it can, it makes each strip part of one row or a few whole
  // rows, so that neighbouring walks take the same branches.
  void cut(const Conv& conv, int rows) {
    int &strip = timeline.strip_columns, &gap = timeline.gap;
    strip = rows * dilation.value;
    gap = kChunkRows;
    if (conv.cu_seqlens) return;
    if (conv.length + gap <= strip) {
      strip -= strip % static_cast<int>(conv.length + gap);
    } else {
      gap = static_cast<int>(floor_modulo(-conv.length, strip));
    }
  }

  int64_t walks(const Conv& conv) const { return timeline.strips(conv) * dilation.value; }

  // Calls `visit(sequence, first, rows)` for each sequence that a walk crosses.
  template <typename Visit>
  CONV_DEVICE void walk(const Conv& conv, int64_t item, Visit visit) const {
    const uint32_t index = static_cast<uint32_t>(item);
    const int phase = dilation.remainder(index);
    timeline.for_each_piece(
        conv, dilation.quotient(index), [&](const Sequence& sequence, int64_t first, int count) {
          const int rows = dilation.quotient(count + dilation.value - 1 - phase);
          if (rows > 0) visit(sequence, first + phase, rows);
        });
  }
};

template <typename T>
CONV_DEVICE RowCursor rows_of(const View& view, const Conv& conv, const Sequence& sequence,
                              int64_t channel, int64_t first) {
  return {reinterpret_cast<char*>(view.at<T>(sequence.row, channel, sequence.begin + first)),
          static_cast<int>(view.time_stride) * conv.filter.dilation * static_cast<int>(sizeof(T))};
}

template <typename T, int kChannels>
CONV_DEVICE void fill_rows(RowCursor target, int rows, float value) {
  float values[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) values[c] = value;
#pragma unroll 1
  for (int row = 0; row < rows; ++row) Packed<T, kChannels>::round(values).store(target[row]);
}

// Whether a thread can move `channels` of a row of `view` as it does those of `x`: in one access,
// with no conversion.
inline bool moves_like_x(const Conv& conv, const View& view, int channels) {
  return view && view.dtype == conv.x.dtype && packs_channels(view, channels);
}

// How a kernel loads its filter and its state.
struct WindowLayout : TapLayout {
  bool state_moves_like_x;

  WindowLayout(const Conv& conv, int channels)
      : TapLayout(conv.filter, 1),
        state_moves_like_x(moves_like_x(conv, conv.states.values, channels)) {}
};

// Loads the rows before `first` by lag: those of `x`, and those of a state that moves like it.
template <typename Shape, int kTaps>
CONV_DEVICE void load_earlier_rows(typename Shape::Row (&rows)[kTaps], const Conv& conv,
                                   const WindowLayout& layout, const Sequence& sequence,
                                   int64_t channel, int64_t first) {
  using T = typename Shape::T;
  const int dilation = conv.filter.dilation, history = conv.filter.history();
  const int earlier = static_cast<int>(first < history ? first : history);
  const RowCursor x = rows_of<T>(conv.x, conv, sequence, channel, first);
  const char* source = opaque(x.first);
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    source -= x.step;
    if (earlier >= lag * dilation) rows[lag] = Shape::load(source);
  }
  if (!sequence.has_state || earlier == history || !layout.state_moves_like_x) return;
  const States& states = conv.states;
  const T* state = states.values.at<T>(sequence.slot, channel, 0);
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const int position = earlier - lag * dilation;
    if (position < 0 && position >= -history) {
      rows[lag] = Shape::Row::load(state + sequence.state_column(position, states.columns) *
                                               states.values.time_stride);
    }
  }
}

// Loads the filter, and the inputs before `first`. The rows are asked for first and unpacked last,
// so that everything is in flight together.
template <typename Shape, int kTaps, int kChannels>
CONV_DEVICE void begin_walk(Window<kTaps, kChannels>& window, const Conv& conv,
                            const WindowLayout& layout, const Sequence& sequence, int64_t channel,
                            int64_t first) {
  const Filter& filter = conv.filter;
  typename Shape::Row rows[kTaps] = {};
  load_earlier_rows<Shape>(rows, conv, layout, sequence, channel, first);
  window.filter.template load<typename Shape::T>(filter, layout, channel);
#pragma unroll
  for (int lag = kTaps - 1; lag > 0; --lag) window.push(rows[lag]);

  if (!sequence.has_state || first >= filter.history() || layout.state_moves_like_x) return;
  const int earlier = static_cast<int>(first);
  AnyElement elements[kTaps - 1][kChannels];
#pragma unroll
  for (int i = 0; i < (kTaps - 1) * kChannels; ++i) {
    const int position = earlier - (i / kChannels + 1) * filter.dilation;
    elements[i / kChannels][i % kChannels] = StateReader(conv, sequence, channel + i % kChannels)
                                                 .load(min(max(position, -filter.history()), -1));
  }
#pragma unroll
  for (int i = 0; i < (kTaps - 1) * kChannels; ++i) {
    const int age = i / kChannels, c = i % kChannels;
    if (earlier < (age + 1) * filter.dilation)
      window.inputs[age][c] = elements[age][c].value(conv.states.values.dtype);
  }
}

// A walk stops at the ends of ragged sequences by itself, so only `seq_idx` needs masks.
inline TapMasks walk_masks(const Conv& conv, Context& context) {
  return conv.seq_idx ? make_tap_masks(conv, conv.filter.dilation, context) : TapMasks{};
}

// The most channels for each thread, up to `channels`, that a view's alignment allows.
inline int aligned_channels(const Conv& conv, const View& view, int channels) {
  while (conv.channels % channels != 0 || !packs_channels(view, channels)) channels /= 2;
  return channels;
}

// A tiny input takes as long as one thread does, so there each gets fewer channels (H100). Tensors
// narrower than any model's are left alone, so that small tests still reach every kernel.
inline int channels_that_fill(const Conv& conv, int channels, const Context& context) {
  constexpr int kNarrowestModel = 64;
  const int64_t chunks = conv.rows * conv.channels * ceil_div(conv.length, kChunkRows);
  while (channels > 1 && conv.channels >= kNarrowestModel &&
         chunks / channels < compute_units(context) * kThreads)
    channels /= 2;
  return channels;
}

// The most channels for each thread. More than 8 bytes of a row, or 16 weights, cost more in
// registers than they save in instructions (H200).
template <typename T, int kTaps, int kMostWeights = 16>
constexpr int kMostChannels = std::min<int>(8 / sizeof(T), kMostWeights / kTaps);

// Calls `body(channels, pieces)` with the widest RowShape that a forward can use.
template <int kMost, typename Body>
void with_forward_shape(const Conv& conv, const View& out, const Context& context, Body body) {
  const int stored = aligned_channels(conv, out, channels_that_fill(conv, kMost, context)),
            loaded = aligned_channels(conv, conv.x, stored);
  // A slice of a wider tensor may be less aligned than the result.
  if constexpr (kMost == 4) {
    if (stored == 4 && loaded == 2) return body(Constant<4>{}, Constant<2>{});
  }
  with_at_least<1, 2, kMost>(loaded, [&](auto channels) { body(channels, Constant<1>{}); });
}

}  // namespace causal_conv1d::gpu
