// One call's arguments, with shapes and types already checked. Index values are not checked.
#pragma once

#include "fusion.h"

namespace causal_conv1d {

constexpr int kMaxWidth = 256;
constexpr int kMaxHistory = 1024;
constexpr int kMaxDraftSize = 1 << 24;  // of the tokens, the sequences and a slot's columns

struct Filter {
  View weight;  // (channel, tap), oldest tap first
  View bias;    // (channel), optional
  int width = 1;
  int dilation = 1;
  Activation activation = Activation::kIdentity;

  CONV_INLINE int history() const { return (width - 1) * dilation; }
};

// The inputs that came before each sequence: `initial_states`, or the pool `conv_state`.
struct States {
  View values;  // (slot, channel, column), optional: absent counts as zeros
  int64_t slots = 0;
  int64_t columns = 0;      // at least the filter's history, even where `values` is absent
  IndexView slot_of;        // `conv_state_indices`; absent: sequence i has slot i
  IndexView has_values;     // `has_initial_state`; absent: true
  IndexView ring_position;  // `cache_seqlens`; absent: the newest input is in the last column
  int64_t pad_slot = -1;  // `pad_slot_id`: an entry of `slot_of` that is padding, as negatives are
};

// The sequences are the batch entries of `x`, or with `cu_seqlens` the pieces of its only one.
struct Conv {
  View x;  // (batch, channel, time)
  int64_t batch_size = 0;
  int64_t channels = 0;
  int64_t length = 0;
  int64_t sequences = 0;
  Filter filter;
  IndexView seq_idx;     // (batch, time), optional
  IndexView cu_seqlens;  // (sequences + 1), optional, never given with `seq_idx`
  States states;
  bool keeps_padding = false;  // with a pool and `out=`: the output of padding is not written
  // (batch): the tokens up to the last that `seq_idx` doesn't mark as padding. The backend finds
  // them, for the final states and their gradient.
  int64_t* unpadded_lengths = nullptr;
};

// The state just after each draft token.
struct Windows {
  bool is_given = false;  // `values` has no data where the history is empty
  View values;            // (row, channel, column), at each row's first step
  int64_t step_stride = 0;
  int64_t rows = 0, steps = 0;
  IndexView row_of;  // `window_indices`; absent: sequence i has row i
};

// What a call on draft tokens adds to a Conv.
struct Drafts {
  // The engines' layout, where a slot starts with the history. With `counts` it starts with the
  // last call's history less its oldest value, followed by that call's tokens.
  bool history_at_front = false;
  IndexView counts;   // (sequence), optional: of rejected tokens, or at the front of accepted ones
  IndexView parents;  // (batch, time); absent: every sequence is a chain
  // (batch, time), optional, never with `cu_seqlens`. The call then fills `parents` from them.
  IndexView first_child, next_sibling;
  Windows windows;
};

// Some of the output's channels, or in a backward their gradient.
struct Part {
  View view;
  int64_t channels = 0;
  int64_t head_size = 0;  // 0 unless it is normalised
};

constexpr int kMaxParts = 4;

// A call's outputs, and the fusion that makes them. An unfused call has one part.
struct Outputs {
  Fusion fusion = Fusion::kNone;
  Part parts[kMaxParts];
  int part_count = 0;
  float eps = 0.0f;
};

inline Outputs one_output(const Conv& conv, const View& out) {
  return {Fusion::kNone, {{out, conv.channels}}, 1};
}

struct Gradients {
  View dout;    // shape and dtype of `x`
  View dfinal;  // (sequence, channel, history), optional
  // The results. Every element of each is written, provided that `cu_seqlens` is in order.
  View dx;        // shape and dtype of `x`
  View dweight;   // (channel, tap)
  View dbias;     // (channel), optional
  View dinitial;  // (sequence, channel, history), optional even where there are initial states
};

}  // namespace causal_conv1d
