// How a thread begins its tile of a sequence, and saves a state at its end.
#pragma once

#include "../common/element.h"
#include "../common/indexing.h"
#include "../common/window.h"
#include "pipeline.h"
#include "plan.h"

namespace causal_conv1d::gpu {

// Calls `visit(sequence, first, tokens)` for each sequence that a thread's tile crosses.
template <bool kEmptyToo = false, typename Visit>
CONV_DEVICE void for_each_sequence(const ThreadTiling& tiling, const Conv& conv, int64_t tile,
                                   Visit visit) {
  const FastDivmod& dilation = tiling.dilation;
  const uint32_t index = static_cast<uint32_t>(tile);
  const int phase = dilation.remainder(index);
  for_each_segment<kEmptyToo>(tiling.scheduler, conv, dilation.quotient(index),
                              [&](const Sequence& sequence, int64_t first, int count) {
                                const int tokens =
                                    dilation.quotient(count + dilation.value - 1 - phase);
                                if (tokens > 0 || count == 0)
                                  visit(sequence, first + phase, tokens);
                              });
}

// Where a thread begins in one sequence. The fast forward passes 32-bit values and a constant
// dilation, and the compiler folds them into the code that follows.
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
CONV_DEVICE void fill_tokens(TokenCursor target, int tokens, float value) {
  float values[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c) values[c] = value;
#pragma unroll 1
  for (int i = 0; i < tokens; ++i) Vec<T, kChannels>::round(values).store(target.take());
}

// `token_at(lag)` is the token that many before the sequence's end.
template <typename T, int kTaps, typename TokenAt>
CONV_DEVICE void store_final_state(const Conv& conv, const View& final_states, int64_t slot,
                                   int64_t channel, TokenAt token_at) {
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const int column = conv.filter.width - 1 - lag;
    if (column >= 0) token_at(lag).store(final_states.at<T>(slot, channel, column));
  }
}

// How a kernel loads its filter and its initial state.
struct WindowLayout : FilterLayout {
  bool state_moves_like_x;

  WindowLayout(const Conv& conv, int channels)
      : FilterLayout(conv.filter, 1),
        state_moves_like_x(moves_like_x(conv, conv.states.values, channels)) {}
};

// Loads the tokens before the start, by lag: from `x`, and from a state that moves like it.
template <typename Access, int kTaps>
CONV_DEVICE void load_history(typename Access::Token (&tokens)[kTaps], const Conv& conv,
                              const WindowLayout& layout, const TileStart& start) {
  using T = typename Access::T;
  const Sequence& sequence = start.sequence;
  const int history = (conv.filter.width - 1) * start.dilation;
  const int in_x = static_cast<int>(start.first < history ? start.first : history);
  TokenCursor x = start.cursor<T>(conv.x).before();
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const char* source = x.take();
    if (in_x >= lag * start.dilation) tokens[lag] = Access::load(source);
  }
  if (!sequence.has_state || in_x == history || !layout.state_moves_like_x) return;
  const States& states = conv.states;
  const T* state = states.values.at<T>(sequence.slot, start.channel, 0);
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const int position = in_x - lag * start.dilation;
    if (position < 0 && position >= -history) {
      tokens[lag] = Access::Token::load(state + sequence.state_column(position, states.columns) *
                                                    states.values.time_stride);
    }
  }
}

// Fills the window with the filter and the inputs before the start. Those are loaded first and
// unpacked last, so that everything is in flight together.
template <typename Access, bool kVectorizedFilter = false, int kTaps, int kChannels>
CONV_DEVICE void begin_tile(Window<kTaps, kChannels>& window, const Conv& conv,
                            const WindowLayout& layout, const TileStart& start) {
  typename Access::Token tokens[kTaps] = {};
  load_history<Access>(tokens, conv, layout, start);
  if constexpr (kVectorizedFilter) {
    window.filter.template load_vectorized<typename Access::T>(conv.filter, start.channel);
  } else {
    window.filter.template load<typename Access::T>(conv.filter, layout, start.channel);
  }
#pragma unroll
  for (int lag = kTaps - 1; lag > 0; --lag) window.push(tokens[lag]);

  const int history = conv.filter.history();
  if (!start.sequence.has_state || start.first >= history || layout.state_moves_like_x) return;
  // Any other state comes an element at a time, in a rolled loop to save registers. Each turn
  // pushes the window's oldest input back in, or in its place the state's.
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

}  // namespace causal_conv1d::gpu
