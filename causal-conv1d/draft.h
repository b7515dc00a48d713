// Where a sequence of draft tokens lies, and which inputs each token follows. No index value leads
// outside a tensor. The host builds these classes, so that a GPU thread has little left to work
// out.
//
// A position is a token of the sequence, or from -1 back a value of its history.
#pragma once

#include "index_words.h"
#include "sequence.h"

namespace causal_conv1d {

// The most tokens that a slot has room for with `num_accepted`, and so the largest count.
inline int64_t slot_tokens(const Conv& conv) {
  return conv.states.columns - conv.filter.history() + 1;
}

// Whether each window is the one before, moved on by a column, as SGLang lays out a chain's.
inline bool windows_overlap(const Windows& windows, int history) {
  return history > 1 && windows.steps > 1 && windows.step_stride == windows.values.time_stride;
}

// The (row, channel, column) view of every row's window after `token`. They must have data.
CONV_INLINE View windows_at(const Windows& windows, int token) {
  View view = windows.values;
  view.data = static_cast<char*>(view.data) + token * windows.step_stride * size_of(view.dtype);
  return view;
}

struct DraftSequence {
  uint32_t batch;  // its entry of `x`
  uint32_t begin;  // its first token in that entry
  int length;
  Status status;  // a wrong count or window counts as a bad slot
  int64_t slot;
  uint32_t history_column;  // where its history begins
  int dropped;              // the oldest of the history and the tokens, which the slot doesn't get
  int64_t window_row;       // negative for none
};

// Finds a sequence in two steps, between which a GPU thread issues its other loads. Without
// kWindows, `window_indices` is not loaded.
class DraftFinder {
 public:
  struct Indices {
    uint32_t index;
    IndexWords::Loaded begin, end, slot, accepted, window_row;
  };

  DraftFinder(const Conv& conv, const Drafts& drafts)
      : offsets_(conv.cu_seqlens),
        slot_of_(conv.states.slot_of),
        num_accepted_(drafts.num_accepted),
        row_of_(drafts.windows.row_of),
        slots_(conv.states.slots),
        pad_slot_(conv.states.pad_slot),
        window_rows_(drafts.windows.rows),
        sequences_(static_cast<uint32_t>(conv.sequences)),
        length_(static_cast<int>(conv.length)),
        max_accepted_(at_most(slot_tokens(conv), INT32_MAX)),
        max_length_(length_),
        has_windows_(drafts.windows.is_given) {
    if (num_accepted_) max_length_ = at_most(slot_tokens(conv), max_length_);
    if (has_windows_) max_length_ = at_most(drafts.windows.steps, max_length_);
  }

  // `index` is below sequences_with_padding(conv).
  template <bool kWindows = true>
  CONV_INLINE Indices load(uint32_t index) const {
    const bool is_real = index < sequences_;
    return {index,
            offsets_.load_or(0, index),
            offsets_.load_or(length_, index + 1, is_real),
            slot_of_.load_or(index, index, is_real),
            num_accepted_.load_or(1, index, is_real),
            row_of_.load_or(index, index, is_real && kWindows)};
  }

  template <bool kWindows = true>
  CONV_INLINE DraftSequence find(const Indices& indices) const {
    const int begin = within(indices.begin.low, 0, length_);
    const int length = within(indices.end.low, begin, length_) - begin;
    const int accepted = num_accepted_.small_value(indices.accepted);
    const int64_t slot = indices.index < sequences_ ? slot_of_.value(indices.slot) : -1;
    const int64_t row = kWindows && has_windows_ ? row_of_.value(indices.window_row) : -1;
    const bool fits = accepted >= 1 && accepted <= max_accepted_ && length <= max_length_ &&
                      (!kWindows || row < window_rows_);
    const Status status = slot_status(slot, slots_, pad_slot_);
    return {offsets_ ? 0 : indices.index,
            static_cast<uint32_t>(begin),
            length,
            status == Status::kLive && !fits ? Status::kBadSlot : status,
            slot,
            static_cast<uint32_t>(accepted) - 1,
            num_accepted_ ? 1 : length,
            row};
  }

  CONV_INLINE DraftSequence operator()(uint32_t index) const { return find(load(index)); }

 private:
  static int at_most(int64_t value, int limit) {
    return value < limit ? static_cast<int>(value) : limit;
  }

  static CONV_INLINE int within(int value, int low, int high) {
    const int raised = value > low ? value : low;
    return raised < high ? raised : high;
  }

  IndexWords offsets_, slot_of_, num_accepted_, row_of_;
  int64_t slots_, pad_slot_, window_rows_;
  uint32_t sequences_;
  int length_, max_accepted_, max_length_;
  bool has_windows_;
};

struct Links {
  int first_child, next_sibling;
};

// Looks back along the token's earlier siblings, for the parent of the first. That of the root, and
// of a token that no link reaches, is 0.
template <typename LinksOf>
CONV_INLINE int linked_parent(int token, LinksOf links_of) {
  for (int earlier = token - 1; earlier > 0; --earlier) {
    const Links links = links_of(earlier);
    if (links.first_child == token) return earlier;
    if (links.next_sibling == token) token = earlier;
  }
  return 0;
}

// Which token follows which. With no parents, every sequence is a chain.
class DraftTree {
 public:
  struct LoadedLinks {
    IndexWords::Loaded child, sibling;
  };

  explicit DraftTree(const Drafts& drafts)
      : parents_(drafts.parents),
        first_child_(drafts.first_child),
        next_sibling_(drafts.next_sibling) {}

  CONV_INLINE bool is_chain() const { return !parents_; }
  CONV_INLINE bool has_links() const { return static_cast<bool>(first_child_); }

  // The position before `position` on its path. A wrong parent counts as the token just before.
  CONV_INLINE int before(const DraftSequence& sequence, int position) const {
    if (is_chain() || position <= 0) return position - 1;
    const int parent =
        parents_.small_value(parents_.load(sequence.batch, sequence.begin + position));
    return parent >= 0 && parent < position ? parent : position - 1;
  }

  CONV_INLINE LoadedLinks load_links(uint32_t batch, int token) const {
    return {first_child_.load(batch, token), next_sibling_.load(batch, token)};
  }

  CONV_INLINE Links links(LoadedLinks loaded) const {
    return {first_child_.small_value(loaded.child), next_sibling_.small_value(loaded.sibling)};
  }

  CONV_INLINE void store_parent(uint32_t batch, int token, int parent) const {
    parents_.store(batch, token, parent);
  }

  CONV_INLINE void fill_parent(uint32_t batch, int token) const {
    const auto links_of = [&](int earlier) { return links(load_links(batch, earlier)); };
    store_parent(batch, token, linked_parent(token, links_of));
  }

 private:
  IndexWords parents_, first_child_, next_sibling_;
};

}  // namespace causal_conv1d
