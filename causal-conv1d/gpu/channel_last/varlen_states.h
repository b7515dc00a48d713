// The states of a varlen batch, for a forward whose tiles know nothing of them.
#pragma once

#include "tile.h"

namespace causal_conv1d::gpu {

// A thread owns a few channels of one sequence's state. It writes the first outputs, which read the
// state, and the final state where that is given. No other thread touches either, so the state can
// change in place. For a slot past the pool it writes every output, as NaN.
template <int kTaps, Fusion kFusion, typename T, int kChannels>
CONV_DEVICE void begin_sequence(const Seam<kFusion, T, kChannels>& seam, const Conv& conv,
                                const WindowLayout& layout, const Sequence& sequence,
                                int64_t channel, const View& whole_out,
                                const StateTarget& final_states) {
  using Token = Vec<T, kChannels>;
  const TileStart start = {sequence, channel, 0, 1};
  TokenCursor x = start.cursor<T>(conv.x), out = start.cursor<T>(seam.own_part(whole_out));
  if (sequence.status == Status::kPadding) return;  // its outputs are left to the tiles
  if (sequence.status == Status::kBadSlot)
    return fill_tokens<T, kChannels>(out, static_cast<int>(sequence.length),
                                     skipped_output(sequence.status));

  // All loads come before the first store.
  const int outputs = min(static_cast<int>(sequence.length), conv.filter.width - 1);
  typename Seam<kFusion, T, kChannels>::Slices inputs[kTaps - 1] = {};
#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) {
    const char* source = x.take();
    if (i < outputs) inputs[i] = seam.load(source);
  }
  // In place, an empty sequence leaves its slot alone, even one that `has_initial_state` hides.
  const bool saves = final_states.view &&
                     (sequence.length > 0 || final_states.view.data != conv.states.values.data);
  Token last[kTaps] = {};
  if (saves) load_history<true>(last, seam, conv, layout, {sequence, channel, sequence.length, 1});
  Window<kTaps, kChannels> window = {};
  begin_tile<false, true>(window, seam, conv, layout, start);

#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) {
    if (i < outputs)
      seam.step(window, inputs[i].of, seam.compiled(conv.filter.activation), layout.taps)
          .store(out.take());
  }
  if (saves)
    store_final_state<T, kTaps>(conv, final_states, sequence.slot, channel,
                                [&](int lag) { return last[lag]; });
}

}  // namespace causal_conv1d::gpu
