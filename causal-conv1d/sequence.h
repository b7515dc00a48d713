// Where a sequence lies in `x` and in the states. No index value leads outside either.
#pragma once

#include "problem.h"

namespace causal_conv1d {

enum class Status : int32_t {
  kLive,
  kPadding,  // a padding slot, or the tokens past the last offset: the output is 0
  kBadSlot,  // a slot past the pool: the output is NaN
};

struct Sequence {
  int64_t batch = 0;   // its entry of `x`
  int64_t begin = 0;   // its first token in that entry
  int64_t length = 0;  // 0 or more
  int64_t slot = 0;
  int64_t oldest_column = 0;  // of its state, which the first new input replaces in a ring
  Status status = Status::kLive;
  bool has_state = false;  // whether the slot is read, rather than taken as zeros

  // The state column of `position`, from -columns to -1.
  CONV_INLINE int64_t state_column(int64_t position, int64_t columns) const {
    const int64_t column = oldest_column + position;
    return column < 0 ? column + columns : column;
  }
};

// With `cu_seqlens`, the tokens past the last offset count as one more sequence, of padding.
CONV_INLINE int64_t sequences_with_padding(const Conv& conv) {
  return conv.sequences + (conv.cu_seqlens ? 1 : 0);
}

// Where sequence `index` begins in a varlen batch.
CONV_INLINE int64_t varlen_begin(const Conv& conv, int64_t index) {
  if (index > conv.sequences) return conv.length;
  const int64_t offset = conv.cu_seqlens(index);
  return offset < 0 ? 0 : offset > conv.length ? conv.length : offset;
}

// Binary search: the last index below `count` whose `start` is at most `position`, or 0.
template <typename Integer, typename Start>
CONV_INLINE Integer last_start_up_to(Integer position, Integer count, Start start) {
  Integer low = 0, high = count;
  while (high - low > 1) {
    const Integer middle = low + ((high - low) >> 1);
    (start(middle) <= position ? low : high) = middle;
  }
  return low;
}

CONV_INLINE int64_t floor_modulo(int64_t value, int64_t modulus) {
  const int64_t remainder = value % modulus;
  return remainder < 0 ? remainder + modulus : remainder;
}

CONV_INLINE Status slot_status(int64_t slot, int64_t slots, int64_t pad_slot) {
  if (slot < 0 || slot == pad_slot) return Status::kPadding;
  return slot < slots ? Status::kLive : Status::kBadSlot;
}

CONV_INLINE Status slot_status(int64_t slot, const States& states) {
  return slot_status(slot, states.slots, states.pad_slot);
}

CONV_INLINE Status sequence_status(const States& states, int64_t index) {
  return states.slot_of ? slot_status(states.slot_of(index), states) : Status::kLive;
}

// Whether a sequence's part of `out` keeps what the caller had in it.
CONV_INLINE bool skips_output(Status status, bool keeps_padding) {
  return keeps_padding && status == Status::kPadding;
}

// `index` is below sequences_with_padding(conv).
CONV_INLINE Sequence sequence_at(const Conv& conv, int64_t index) {
  Sequence sequence;
  if (conv.cu_seqlens) {
    sequence.begin = varlen_begin(conv, index);
    const int64_t end = varlen_begin(conv, index + 1);
    sequence.length = end > sequence.begin ? end - sequence.begin : 0;
    if (index == conv.sequences) {
      sequence.status = Status::kPadding;
      return sequence;
    }
  } else {
    sequence.batch = index;
    sequence.length = conv.length;
  }

  const States& states = conv.states;
  sequence.slot = index;
  if (!states.values && !states.slot_of) return sequence;
  if (states.slot_of) {
    sequence.slot = states.slot_of(index);
    sequence.status = slot_status(sequence.slot, states);
  }
  sequence.has_state = states.values && sequence.status == Status::kLive &&
                       (!states.has_values || states.has_values(index) != 0);
  if (states.ring_position && states.columns > 0) {
    sequence.oldest_column = floor_modulo(states.ring_position(index), states.columns);
  }
  return sequence;
}

// Whether the input at `source` reaches `target`, a later or equal position of the same batch
// entry. Positions before the start hold the initial state, which carries the first id.
CONV_INLINE bool same_id(const Conv& conv, int64_t batch, int64_t source, int64_t target) {
  if (!conv.seq_idx) return true;
  const int64_t id = conv.seq_idx(batch, target);
  return conv.seq_idx(batch, source < 0 ? 0 : source) == id && id >= 0;
}

// A final state is that of the sequence without the padding at its end.
CONV_INLINE Sequence unpadded(const Conv& conv, Sequence sequence) {
  if (conv.unpadded_lengths) sequence.length = conv.unpadded_lengths[sequence.batch];
  return sequence;
}

// Whether the input at `position`, one of an unpadded sequence's last, shows in its final state.
CONV_INLINE bool reaches_final_state(const Conv& conv, const Sequence& sequence, int64_t position) {
  return sequence.length == 0 || same_id(conv, sequence.batch, position, sequence.length - 1);
}

}  // namespace causal_conv1d
