// Where a sequence of draft tokens lies, and which inputs each token follows. No index value leads
// outside a tensor.
//
// A position is a token of the sequence, or from -1 back a value of its history.
#pragma once

#include "sequence.h"

namespace causal_conv1d {

struct DraftSequence {
  int64_t batch = 0;  // its entry of `x`
  int begin = 0;      // its first token in that entry
  int length = 0;
  int64_t slot = 0;
  int64_t history_column = 0;     // where its history begins
  int64_t window_row = -1;        // negative for none
  Status status = Status::kLive;  // a wrong count or window is a bad slot too
};

// An index that is loaded now and widened later. Widening waits for the load, and a GPU thread
// should have all its indices in flight at once.
class PendingIndex {
 public:
  // Where it isn't `wanted`, or the view is absent, nothing is read and the value is `otherwise`.
  CONV_INLINE PendingIndex(const IndexView& view, int64_t index, bool wanted, int64_t otherwise)
      : wide_(wanted && view ? 0 : otherwise) {
    const int64_t offset = index * view.batch_stride;
    const bool is_narrow = view.type == IndexType::kInt32;
    if (wanted && view && is_narrow) narrow_ = static_cast<const int32_t*>(view.data)[offset];
    if (wanted && view && !is_narrow) wide_ = static_cast<const int64_t*>(view.data)[offset];
  }

  CONV_INLINE int64_t value() const { return wide_ + narrow_; }

 private:
  int32_t narrow_ = 0;
  int64_t wide_;
};

// The most tokens that a slot has room for with `num_accepted`, and so the largest count.
CONV_INLINE int64_t slot_tokens(const Conv& conv) {
  return conv.states.columns - conv.filter.history() + 1;
}

// All the indices of one sequence. `index` is below sequences_with_padding(conv).
class DraftIndices {
 public:
  CONV_INLINE DraftIndices(const Conv& conv, const Drafts& drafts, int64_t index)
      : index_(index),
        is_real_(index < conv.sequences),
        begin_(conv.cu_seqlens, index, true, 0),
        end_(conv.cu_seqlens, index + 1, is_real_, conv.length),
        slot_(conv.states.slot_of, index, is_real_, is_real_ ? index : -1),
        accepted_(drafts.num_accepted, index, is_real_, 1),
        window_row_(drafts.windows.row_of, index, is_real_, drafts.windows.is_given ? index : -1) {}

  CONV_INLINE DraftSequence sequence(const Conv& conv, const Drafts& drafts) const {
    DraftSequence sequence;
    sequence.batch = conv.cu_seqlens ? 0 : index_;
    sequence.begin = static_cast<int>(clamp_offset(conv, begin_.value()));
    const int end = static_cast<int>(clamp_offset(conv, end_.value()));
    sequence.length = end > sequence.begin ? end - sequence.begin : 0;
    sequence.slot = slot_.value();
    sequence.window_row = window_row_.value();
    sequence.status = slot_status(sequence.slot, conv.states);

    const int64_t accepted = accepted_.value(), most = slot_tokens(conv);
    const Windows& windows = drafts.windows;
    const bool fits_slot =
        !drafts.num_accepted || (accepted >= 1 && accepted <= most && sequence.length <= most);
    const bool fits_windows = !windows.is_given || (sequence.window_row < windows.rows &&
                                                    sequence.length <= windows.steps);
    if (fits_slot) sequence.history_column = accepted - 1;
    if (sequence.status == Status::kLive && !(fits_slot && fits_windows))
      sequence.status = Status::kBadSlot;
    return sequence;
  }

 private:
  int64_t index_;
  bool is_real_;  // not the tokens past the last offset
  PendingIndex begin_, end_, slot_, accepted_, window_row_;
};

// The slot gets the history and the tokens, in order, but for this many of the oldest.
CONV_INLINE int dropped_inputs(const Drafts& drafts, const DraftSequence& sequence) {
  return drafts.num_accepted ? 1 : sequence.length;
}

// Whether each window is the one before, moved on by a column, as SGLang lays out a chain's.
CONV_INLINE bool windows_overlap(const Windows& windows, int history) {
  return history > 1 && windows.steps > 1 && windows.step_stride == windows.values.time_stride;
}

// The (row, channel, column) view of every row's window after `token`. They must have data.
CONV_INLINE View windows_at(const Windows& windows, int token) {
  View view = windows.values;
  view.data = static_cast<char*>(view.data) + token * windows.step_stride * size_of(view.dtype);
  return view;
}

// The position before `position` on its path. A wrong parent counts as the token just before.
CONV_INLINE int position_before(const Drafts& drafts, const DraftSequence& sequence, int position) {
  if (!drafts.parents || position <= 0) return position - 1;
  const int64_t parent = drafts.parents(sequence.batch, sequence.begin + position);
  return parent >= 0 && parent < position ? static_cast<int>(parent) : position - 1;
}

// Looks back along the token's earlier siblings, for the parent of the first. It is 0 for the root,
// and for a token that no link reaches.
CONV_INLINE int parent_by_links(const Drafts& drafts, int64_t batch, int token) {
  for (int earlier = token - 1; earlier >= 0; --earlier) {
    const int64_t child = drafts.first_child(batch, earlier);
    const int64_t sibling = drafts.next_sibling(batch, earlier);
    if (child == token) return earlier;
    if (sibling == token) token = earlier;
  }
  return 0;
}

}  // namespace causal_conv1d
