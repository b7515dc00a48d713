// What the channel-last forward and backward share.
//
// A thread owns a few neighbouring channels and walks down a strip of rows, with its window in
// registers. With dilation it takes every dilation-th row, and other threads take those between.
// A thread's share of a strip is its walk. Most of its chunks are plain: whole, and with no mask
// but the filter's own. They run unrolled, with the activation chosen once.
#pragma once

#include <initializer_list>

#include "../auxiliary/tap_masks.h"
#include "../common/dispatch.h"
#include "../common/element.h"
#include "../common/scheduler.h"
#include "../common/window.h"
#include "pipeline.h"

namespace causal_conv1d::gpu {

// Its channels are groups of channels, and its items are walks.
struct ThreadTiling : ItemGrid {
  static constexpr int64_t kMostWalks = INT32_MAX;

  TileScheduler scheduler;
  FastDivmod dilation;

  ThreadTiling(const Conv& conv, int64_t groups, int widest_block)
      : ItemGrid(groups, widest_block), dilation(conv.filter.dilation) {}

  // Makes walks of at most `rows`. Where it can, it makes each strip part of one row or a few whole
  // rows, so that neighbouring walks take the same branches.
  void cut(const Conv& conv, int rows) {
    int &strip = scheduler.range_size, &gap = scheduler.gap;
    strip = rows * dilation.value;
    gap = kChunkTokens;
    if (conv.cu_seqlens) return;
    if (conv.length + gap <= strip) {
      strip -= strip % static_cast<int>(conv.length + gap);
    } else {
      gap = static_cast<int>(floor_modulo(-conv.length, strip));
    }
  }

  int64_t walks(const Conv& conv) const { return scheduler.ranges(conv) * dilation.value; }

  // Calls `visit(sequence, first, rows)` for each sequence that a walk crosses.
  template <bool kEmptyToo = false, typename Visit>
  CONV_DEVICE void walk(const Conv& conv, int64_t item, Visit visit) const {
    const uint32_t index = static_cast<uint32_t>(item);
    const int phase = dilation.remainder(index);
    scheduler.for_each_segment<kEmptyToo>(
        conv, dilation.quotient(index), [&](const Sequence& sequence, int64_t first, int count) {
          const int rows = dilation.quotient(count + dilation.value - 1 - phase);
          if (rows > 0 || count == 0) visit(sequence, first + phase, rows);
        });
  }
};

// Where a thread begins in one sequence. A dense kernel's 32-bit values and constant dilation fold
// into what uses them.
struct TileStart {
  const Sequence& sequence;
  int64_t channel, first;
  int dilation;

  template <typename T>
  CONV_DEVICE TokenCursor cursor(const View& view) const {
    return TokenCursor::at<T>(view, sequence.batch, channel, sequence.begin + first, dilation);
  }
};

template <typename T, int kChannels>
CONV_DEVICE void fill_tokens(TokenCursor target, int rows, float value) {
  float values[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) values[c] = value;
#pragma unroll 1
  for (int row = 0; row < rows; ++row) Vec<T, kChannels>::round(values).store(target.take());
}

// Whether a thread can move `channels` of a row of `view` as it does those of `x`: in one access,
// with no conversion.
inline bool moves_like_x(const Conv& conv, const View& view, int channels) {
  return view && view.dtype == conv.x.dtype && vectorizes_channels(view, channels);
}

// Whether a final state is just the last rows of `x` and of the initial state, moved as they are.
inline bool is_last_rows(const Conv& conv, const View& final_states, int channels) {
  const States& states = conv.states;
  return !conv.seq_idx && conv.filter.dilation == 1 && !states.ring_position &&
         states.columns == conv.filter.history() && moves_like_x(conv, final_states, channels) &&
         (!states.values || moves_like_x(conv, states.values, channels));
}

// `row(lag)` is the row so far before the end.
template <typename T, int kTaps, typename RowAt>
CONV_DEVICE void store_final_state(const Conv& conv, const View& final_states, int64_t slot,
                                   int64_t channel, RowAt row) {
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const int column = conv.filter.width - 1 - lag;
    if (column >= 0) row(lag).store(final_states.at<T>(slot, channel, column));
  }
}

// How a kernel loads its filter and its state.
struct WindowLayout : FilterLayout {
  bool state_moves_like_x;

  WindowLayout(const Conv& conv, int channels)
      : FilterLayout(conv.filter, 1),
        state_moves_like_x(moves_like_x(conv, conv.states.values, channels)) {}
};

// Loads the rows before the start by lag: those of `x`, and those of a state that moves like it.
template <typename Access, int kTaps>
CONV_DEVICE void load_history(typename Access::Token (&rows)[kTaps], const Conv& conv,
                              const WindowLayout& layout, const TileStart& start) {
  using T = typename Access::T;
  const Sequence& sequence = start.sequence;
  const int history = (conv.filter.width - 1) * start.dilation;
  const int earlier = static_cast<int>(start.first < history ? start.first : history);
  TokenCursor x = start.cursor<T>(conv.x).before();
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const char* source = x.take();
    if (earlier >= lag * start.dilation) rows[lag] = Access::load(source);
  }
  if (!sequence.has_state || earlier == history || !layout.state_moves_like_x) return;
  const States& states = conv.states;
  const T* state = states.values.at<T>(sequence.slot, start.channel, 0);
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const int position = earlier - lag * start.dilation;
    if (position < 0 && position >= -history) {
      rows[lag] = Access::Token::load(state + sequence.state_column(position, states.columns) *
                                                  states.values.time_stride);
    }
  }
}

// Loads the filter, and the inputs before the start. The rows are asked for first and unpacked
// last, so that everything is in flight together.
template <typename Access, bool kWholeFilter = false, int kTaps, int kChannels>
CONV_DEVICE void begin_tile(Window<kTaps, kChannels>& window, const Conv& conv,
                            const WindowLayout& layout, const TileStart& start) {
  typename Access::Token rows[kTaps] = {};
  load_history<Access>(rows, conv, layout, start);
  if constexpr (kWholeFilter) {
    window.filter.template load_vectorized<typename Access::T>(conv.filter, start.channel);
  } else {
    window.filter.template load<typename Access::T>(conv.filter, layout, start.channel);
  }
#pragma unroll
  for (int lag = kTaps - 1; lag > 0; --lag) window.push(rows[lag]);

  const int history = conv.filter.history();
  if (!start.sequence.has_state || start.first >= history || layout.state_moves_like_x) return;
  // The window turns once around, which takes fewer registers than loading the state at once.
#pragma unroll 1
  for (int lag = kTaps - 1; lag > 0; --lag) {
    const int position = static_cast<int>(start.first) - lag * start.dilation;
    float values[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const float stored = StateReader(conv, start.sequence, opaque(start.channel) + c)
                               .load(min(max(position, -history), -1))
                               .value(conv.states.values.dtype);
      values[c] = position < 0 ? stored : window.inputs[kTaps - 2][c];
    }
    window.push(values);
  }
}

// A walk stops at the ends of ragged sequences by itself, so only `seq_idx` needs masks.
inline TapMasks walk_masks(const Conv& conv, Context& context) {
  return conv.seq_idx ? make_tap_masks(conv, conv.filter.dilation, context) : TapMasks{};
}

// The most channels for each thread, up to `channels`, that a view's alignment allows.
inline int aligned_channels(const Conv& conv, const View& view, int channels) {
  while (conv.channels % channels != 0 || !vectorizes_channels(view, channels)) channels /= 2;
  return channels;
}

// Narrower tensors get a large input's kernels, so that small tests reach those too.
constexpr int kNarrowestModel = 64;

// A tiny input takes as long as one thread does, so there each gets fewer channels (H100).
inline int channels_that_fill(const Conv& conv, int channels, const Context& context) {
  const int64_t chunks = conv.batch_size * conv.channels * ceil_div(conv.length, kChunkTokens);
  while (channels > 1 && conv.channels >= kNarrowestModel &&
         chunks / channels < sm_count(context) * kThreads)
    channels /= 2;
  return channels;
}

// The channels for each thread, up to `most`, that fill the card and that all `views` allow.
inline int channels_for(const Conv& conv, std::initializer_list<View> views, int most,
                        const Context& context) {
  int channels = channels_that_fill(conv, most, context);
  for (const View& view : views) channels = aligned_channels(conv, view, channels);
  return channels;
}

// The most channels for each thread. More than 8 bytes of a row, or 16 weights, cost more in
// registers than they save in instructions (H200).
template <typename T, int kTaps, int kMostWeights = 16>
constexpr int kMostChannels = std::min<int>(8 / sizeof(T), kMostWeights / kTaps);

// Where the rows in flight take registers too, a thread has room for fewer weights.
template <typename T, int kTaps>
constexpr int kMostBackwardChannels = kMostChannels<T, kTaps, (kVendorHasAsyncCopy ? 16 : 8)>;

inline int backward_channels(const Conv& conv, const Gradients& gradients, int most,
                             const Context& context) {
  return channels_for(conv, {conv.x, gradients.dout, gradients.dx}, most, context);
}

inline bool splits_sectors(const View& result) {
  constexpr int kSectorBytes = 32;
  return result.time_stride * size_of(result.dtype) % kSectorBytes != 0;
}

// A block is a few walks deep and adds up their sums. Where its edges split sectors it is wider,
// and so has fewer edges (H100, H200).
inline int widest_backward_block(const View& dx) {
  if (!splits_sectors(dx)) return kThreads / 4;
  return dx.time_stride * size_of(dx.dtype) % 8 == 0 ? kThreads / 2 : kThreads;
}

// How long the card takes over `blocks`, in halves of the time that one needs on a full compute
// unit. A last wave that is part full saves only half of what it lacks.
inline int64_t time_for(int64_t blocks, int units, int resident_each) {
  const int64_t each = ceil_div(blocks, units);
  return 2 * (each + 1) + (each > resident_each ? floor_modulo(-each, resident_each) : 0);
}

}  // namespace causal_conv1d::gpu
