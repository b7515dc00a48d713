// The fast forward's state blocks. They handle the states of a varlen batch, so its tiles need not.
#pragma once

#include "../../sequence_finder.h"
#include "../common/columns.h"
#include "../common/padding.h"
#include "tile.h"

namespace causal_conv1d::gpu {

// Calls `visit(slot)` with a thread's Columns of a slot that moves as whole vectors. A matrix has 2
// or 3 columns.
template <typename T, int kTaps, int kChannels, typename Visit>
CONV_FLATTEN CONV_DEVICE void with_vector_slot(ColumnAccess access, const States& states,
                                               int64_t slot, int64_t channel, Visit visit) {
  constexpr ColumnAccess kByColumn = ColumnAccess::kByColumn, kAsMatrix = ColumnAccess::kAsMatrix;
  const int history = static_cast<int>(states.columns);
  if (kTaps > kSmallStencil || access == kByColumn)
    return visit(
        Columns<T, kTaps - 1, kChannels, kByColumn>(states.values, history, slot, channel));
  if (history == 3)
    return visit(Columns<T, 3, kChannels, kAsMatrix>(states.values, 3, slot, channel));
  visit(Columns<T, 2, kChannels, kAsMatrix>(states.values, 2, slot, channel));
}

// The whole block calls it. Thread i passes the loaded indices of sequence i, or else of the last.
CONV_DEVICE bool offsets_are_wrong(const Conv& conv, const SequenceFinder& finder,
                                   SequenceFinder::Indices indices) {
  int sequences = static_cast<int>(conv.sequences), sequence = indices.sequence;
#pragma unroll 1
  while (finder.has_right_offsets(indices) && (sequence += kThreads) < sequences) {
    indices = finder.locate(sequence);
    indices.load();
  }
  return offsets_are_wrong(sequence + 1, sequences, [&](int i) {
    return sequence_status(conv.states, i) != Status::kPadding;
  });
}

// A thread owns a few channels of one sequence's state. It writes the first outputs, which read the
// state, and the final state where that is given. No other thread touches either, so the state can
// change in place. For a slot past the pool it writes every output, as NaN. Wrong offsets leave a
// pool as it is, and make other final states NaN. The whole block calls it, for its barriers.
template <int kTaps, Fusion kFusion, typename T, int kChannels>
CONV_DEVICE void run_state_block(const FusionHooks<kFusion, T, kChannels>& hooks, const Conv& conv,
                                 const StencilLayout& layout, const SequenceFinder& finder,
                                 uint32_t item, int64_t channel, const View& whole_out,
                                 const StateTarget& final_states, ColumnAccess access,
                                 bool has_pool) {
  using Token = Vec<T, kChannels>;
  const uint32_t last_sequence = static_cast<uint32_t>(conv.sequences) - 1;
  const uint32_t index = min(item, last_sequence);
  // A thread stalls twice: on the indices with the filter, and then on its tokens with the state.
  auto indices = finder.locate(index), checked = finder.locate(min(threadIdx.x, last_sequence));
  indices.load();
  checked.load();
  const int64_t has_values = conv.states.has_values ? conv.states.has_values(index) : 1;
  Stencil<kTaps, kChannels> stencil = {};
  stencil.filter.template load<T>(conv.filter, layout, channel);
  const bool is_wrong = offsets_are_wrong(conv, finder, checked);
  if (item > last_sequence) return;
  if (is_wrong) {
    if (has_pool || !final_states.view) return;
    const Token wrong = Token::round_each([](int) { return not_a_number(); });
    return store_final_state<T, kTaps>(conv, final_states, index, channel,
                                       [&](int) { return wrong; });
  }
  const auto found = finder.find(indices);
  Sequence sequence;
  sequence.begin = found.begin, sequence.length = found.length;
  sequence.slot = found.slot, sequence.status = found.status;
  sequence.has_state = conv.states.values && opaque(has_values) != 0;

  const TileStart start = {sequence, channel, 0, 1};
  TokenCursor x = start.cursor<T>(conv.x), out = start.cursor<T>(hooks.own_part(whole_out));
  if (sequence.status == Status::kPadding) return;  // its outputs are left to the tiles
  if (sequence.status == Status::kBadSlot)
    return fill_tokens<T, kChannels>(out, static_cast<int>(sequence.length),
                                     skipped_output(sequence.status));

  // In place, an empty sequence leaves its slot alone, even one that `has_initial_state` hides.
  const bool saves = final_states.view &&
                     (sequence.length > 0 || final_states.view.data != conv.states.values.data);
  const int history = conv.filter.width - 1;
  const int outputs = min(static_cast<int>(sequence.length), history);

  // All loads come first, as the compiler can't move one above a store that may alias it.
  typename FusionHooks<kFusion, T, kChannels>::Slices first[kTaps - 1] = {}, last[kTaps - 1] = {};
  TokenCursor tail = TileStart{sequence, channel, sequence.length - outputs, 1}.cursor<T>(conv.x);
#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) {
    const char *from_start = x.take(), *from_tail = tail.take();
    if (i < outputs) first[i] = hooks.load(from_start);
    if (i < outputs && saves) last[i] = hooks.load(from_tail);
  }
  Token state[kTaps] = {};  // by lag
  const auto push = [&](const Token& token) {
    state[0] = token;
#pragma unroll
    for (int lag = kTaps - 1; lag > 0; --lag) state[lag] = state[lag - 1];
  };
  const auto load_slot = [&](auto slot) {
    const auto stored = slot.unpack(slot.load(0));
#pragma unroll
    for (const Token& column : stored.columns) push(column);
  };
  if (access == ColumnAccess::kByElement) {
    load_history<true>(state, hooks, conv, layout, start);
  } else if (sequence.has_state) {
    with_vector_slot<T, kTaps, kChannels>(access, conv.states, sequence.slot, channel, load_slot);
  }
  fill_stencil<true>(stencil, state, conv, layout, start);

#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i) {
    if (i >= outputs) break;
    hooks.step(stencil, first[i].of, hooks.compiled(conv.filter.activation), layout.taps)
        .store(out.take());
    push(hooks.prologue(last[i].of));  // The state gains one of the last inputs each turn.
  }
  if (!saves) return;
  const auto token_at = [&](int lag) { return state[lag]; };
  if (access == ColumnAccess::kByElement)
    return store_final_state<T, kTaps>(conv, final_states, sequence.slot, channel, token_at);
  const auto store_slot = [&](auto slot) {
    typename decltype(slot)::State latest = {};
#pragma unroll
    for (int lag = kTaps - 1; lag > 0; --lag) latest.push(state[lag]);
    slot.store(latest);
  };
  with_vector_slot<T, kTaps, kChannels>(access, conv.states, sequence.slot, channel, store_slot);
}

}  // namespace causal_conv1d::gpu
