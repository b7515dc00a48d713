// The states of a varlen batch, for a forward whose tiles know nothing of them.
#pragma once

#include "../common/register_state.h"
#include "tile.h"

namespace causal_conv1d::gpu {

// These two move a thread's share of a slot of kColumns, in whole vectors. `tokens` are by lag.
template <int kColumns, typename T, int kChannels, int kTaps>
CONV_DEVICE void load_slot(Vec<T, kChannels> (&tokens)[kTaps], Pool pool, const T* source,
                           int64_t column_stride) {
  const auto take = [&](const auto& state) {
#pragma unroll
    for (int lag = 1; lag <= kColumns; ++lag) tokens[lag] = state.columns[kColumns - lag];
  };
  if (pool == Pool::kChannelLast)
    return take(RegisterState<T, kColumns, kChannels, Pool::kChannelLast>(source, column_stride));
  take(RegisterState<T, kColumns, kChannels, Pool::kChannelFirst>(source, column_stride));
}

template <int kColumns, typename T, int kChannels, int kTaps>
CONV_DEVICE void store_slot(const Vec<T, kChannels> (&tokens)[kTaps], Pool pool, T* target,
                            int64_t column_stride) {
  const auto put = [&](auto state) {
#pragma unroll
    for (int lag = 1; lag <= kColumns; ++lag) state.columns[kColumns - lag] = tokens[lag];
    state.store(target, column_stride);
  };
  if (pool == Pool::kChannelLast)
    return put(RegisterState<T, kColumns, kChannels, Pool::kChannelLast>());
  put(RegisterState<T, kColumns, kChannels, Pool::kChannelFirst>());
}

// A thread owns a few channels of one sequence's state. It writes the first outputs, which read the
// state, and the final state where that is given. No other thread touches either, so the state can
// change in place. For a slot past the pool it writes every output, as NaN.
template <int kTaps, Fusion kFusion, typename T, int kChannels>
CONV_DEVICE void begin_sequence(const Seam<kFusion, T, kChannels>& seam, const Conv& conv,
                                const WindowLayout& layout, const Sequence& sequence,
                                int64_t channel, const View& whole_out,
                                const StateTarget& final_states, bool moves_vectors, Pool pool) {
  static_assert(kTaps == kNarrowWindow, "slots move as vectors only with a history of 2 or 3");
  using Token = Vec<T, kChannels>;
  const TileStart start = {sequence, channel, 0, 1};
  TokenCursor x = start.cursor<T>(conv.x), out = start.cursor<T>(seam.own_part(whole_out));
  if (sequence.status == Status::kPadding) return;  // its outputs are left to the tiles
  if (sequence.status == Status::kBadSlot)
    return fill_tokens<T, kChannels>(out, static_cast<int>(sequence.length),
                                     skipped_output(sequence.status));

  // In place, an empty sequence leaves its slot alone, even one that `has_initial_state` hides.
  const bool saves = final_states.view &&
                     (sequence.length > 0 || final_states.view.data != conv.states.values.data);
  const int history = conv.filter.width - 1;
  const int outputs = min(static_cast<int>(sequence.length), history);

  // All loads come before the first store.
  typename Seam<kFusion, T, kChannels>::Slices first[kTaps - 1] = {}, last[kTaps - 1] = {};
  TokenCursor tail = TileStart{sequence, channel, sequence.length - outputs, 1}.cursor<T>(conv.x);
#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) {
    const char *from_start = x.take(), *from_tail = tail.take();
    if (i < outputs) first[i] = seam.load(from_start);
    if (i < outputs && saves) last[i] = seam.load(from_tail);
  }
  Token state[kTaps] = {};  // by lag
  const auto slot = [&] { return conv.states.values.at<T>(sequence.slot, channel, 0); };
  const int64_t stride = conv.states.values.time_stride;
  if (!moves_vectors) {
    load_history<true>(state, seam, conv, layout, start);
  } else if (sequence.has_state) {
    history == 3 ? load_slot<3>(state, pool, slot(), stride)
                 : load_slot<2>(state, pool, slot(), stride);
  }
  Window<kTaps, kChannels> window = {};
  fill_window<false, true>(window, state, conv, layout, start);

#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) {
    if (i >= outputs) break;
    seam.step(window, first[i].of, seam.compiled(conv.filter.activation), layout.taps)
        .store(out.take());
    state[0] = seam.prologue(last[i].of);  // The state gains one of the last inputs each turn.
#pragma unroll
    for (int lag = kTaps - 1; lag > 0; --lag) state[lag] = state[lag - 1];
  }
  if (!saves) return;
  if (moves_vectors)
    return history == 3 ? store_slot<3>(state, pool, slot(), stride)
                        : store_slot<2>(state, pool, slot(), stride);
  store_final_state<T, kTaps>(conv, final_states, sequence.slot, channel,
                              [&](int lag) { return state[lag]; });
}

}  // namespace causal_conv1d::gpu
