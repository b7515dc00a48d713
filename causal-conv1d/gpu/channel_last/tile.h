// How a thread begins its tile of a sequence, and saves a state at its end.
#pragma once

#include "../common/indexing.h"
#include "../fusion/hooks.h"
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
  const auto same = [=](int) { return value; };
#pragma unroll 1
  for (int i = 0; i < tokens; ++i) Vec<T, kChannels>::round_each(same).store(target.take());
}

// How a kernel loads its filter and its initial state.
struct StencilLayout : FilterLayout {
  bool state_moves_like_x;
  // It has the type of `x`, but its channels lie apart, as in SGLang's pool.
  bool state_is_scattered;

  StencilLayout(const Conv& conv, int channels)
      : FilterLayout(conv.filter, 1),
        state_moves_like_x(moves_like_x(conv, conv.states.values, channels)),
        state_is_scattered(!state_moves_like_x && moves_like_x(conv, conv.states.values, 1)) {}

  // Gathering costs registers, so only the code that serves a pool does it.
  template <bool kGathers>
  CONV_DEVICE bool loads_state_as_tokens() const {
    return state_moves_like_x || (kGathers && state_is_scattered);
  }
};

// Where a kernel writes the final states.
struct StateTarget {
  View view;  // optional
  bool is_scattered;

  StateTarget(const Conv& conv, const View& view, int channels)
      : view(view), is_scattered(!moves_like_x(conv, view, channels)) {}
};

// `token_at(lag)` is the token that many before the sequence's end.
template <typename T, int kTaps, bool kScatters = true, typename TokenAt>
CONV_DEVICE void store_final_state(const Conv& conv, const StateTarget& states, int64_t slot,
                                   int64_t channel, TokenAt token_at) {
  const bool scatters = kScatters && states.is_scattered;
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const int column = conv.filter.width - 1 - lag;
    if (column < 0) continue;
    T* target = states.view.at<T>(slot, channel, column);
    if (scatters) token_at(lag).scatter(target, states.view.channel_stride);
    if (!scatters) token_at(lag).store(target);
  }
}

// Loads the inputs before the start, by lag: from `x`, and from a state that loads as tokens.
template <bool kGathers, typename T, int kChannels, int kTaps, Fusion kFusion>
CONV_DEVICE void load_history(Vec<T, kChannels> (&tokens)[kTaps],
                              const FusionHooks<kFusion, T, kChannels>& hooks, const Conv& conv,
                              const StencilLayout& layout, const TileStart& start) {
  using Token = Vec<T, kChannels>;
  const Sequence& sequence = start.sequence;
  const int history = (conv.filter.width - 1) * start.dilation;
  const int in_x = static_cast<int>(start.first < history ? start.first : history);
  TokenCursor x = start.cursor<T>(conv.x).before();
  typename FusionHooks<kFusion, T, kChannels>::Slices slices[kTaps] = {};
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const char* source = x.take();
    if (in_x >= lag * start.dilation) slices[lag] = hooks.load(source);
  }
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) tokens[lag] = hooks.prologue(slices[lag].of);
  if (!sequence.has_state || in_x == history || !layout.loads_state_as_tokens<kGathers>()) return;
  const States& states = conv.states;
  const T* state = states.values.at<T>(sequence.slot, start.channel, 0);
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const int position = in_x - lag * start.dilation;
    if (position < 0 && position >= -history) {
      const T* source =
          state + sequence.state_column(position, states.columns) * states.values.time_stride;
      tokens[lag] = kGathers && layout.state_is_scattered
                        ? Token::gather(source, states.values.channel_stride)
                        : Token::load(source);
    }
  }
}

// Fills the stencil with the `tokens` of load_history, and any state that it skipped.
template <bool kGathers, typename T, int kChannels, int kTaps>
CONV_DEVICE void fill_stencil(Stencil<kTaps, kChannels>& stencil,
                              const Vec<T, kChannels> (&tokens)[kTaps], const Conv& conv,
                              const StencilLayout& layout, const TileStart& start) {
#pragma unroll
  for (int lag = kTaps - 1; lag > 0; --lag) stencil.push(tokens[lag]);

  const int history = conv.filter.history();
  if (!start.sequence.has_state || start.first >= history ||
      layout.loads_state_as_tokens<kGathers>())
    return;
  // Any other state is loaded by elements, in a rolled loop to save registers. That can't index
  // registers, so it rotates the stencil once around, replacing the inputs before the sequence.
#pragma unroll 1
  for (int lag = kTaps - 1; lag > 0; --lag) {
    const int position = static_cast<int>(start.first) - lag * start.dilation;
    float values[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const StateReader state = {conv.states, start.sequence, opaque(start.channel) + c};
      const float stored =
          state.load(min(max(position, -history), -1)).value(conv.states.values.dtype);
      values[c] = position < 0 ? stored : stencil.inputs[kTaps - 2][c];
    }
    stencil.push(values);
  }
}

// The history is loaded first and unpacked last, so that its loads overlap the filter's.
template <bool kExactFilter = false, bool kGathers = false, typename T, int kChannels, int kTaps,
          Fusion kFusion>
CONV_DEVICE void begin_tile(Stencil<kTaps, kChannels>& stencil,
                            const FusionHooks<kFusion, T, kChannels>& hooks, const Conv& conv,
                            const StencilLayout& layout, const TileStart& start) {
  Vec<T, kChannels> tokens[kTaps];
  load_history<kGathers>(tokens, hooks, conv, layout, start);
  if constexpr (kExactFilter) {
    stencil.filter.template load_exact<T>(conv.filter, start.channel);
  } else {
    stencil.filter.template load<T>(conv.filter, layout, start.channel);
  }
  fill_stencil<kGathers>(stencil, tokens, conv, layout, start);
}

}  // namespace causal_conv1d::gpu
