// Where a sequence of draft tokens lies, and which inputs each token follows. No index value leads
// outside a tensor. The host builds these classes, which saves each GPU thread the setup.
//
// A position is a token of the sequence, or from -1 back a value of its history.
#pragma once

#include "sequence_finder.h"

namespace causal_conv1d {

inline int64_t spare_columns(const Conv& conv) {
  return conv.states.columns - conv.filter.history();
}

// With accepted counts, the engines' slot keeps all of a call's tokens, so they must fit in it.
inline bool keeps_every_token(const Drafts& drafts) {
  return drafts.history_at_front && drafts.counts;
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

// A wrong count or window row gives kBadSlot. `history_at_front` changes only the two columns.
struct DraftSequence : SequenceFinder::Found {
  uint32_t read_column;  // where the history begins
  int write_column;      // where it goes, with the tokens after it. Negative columns are dropped
  int64_t window_row;    // negative for none
};

// A SequenceFinder with the indices of drafts. Without kWindows, `window_indices` is not loaded.
class DraftFinder {
 public:
  struct Indices : SequenceFinder::Indices {
    Index count, window_row;

    CONV_INLINE void load() { SequenceFinder::Indices::load(), count.load(), window_row.load(); }
  };

  DraftFinder(const Conv& conv, const Drafts& drafts)
      : sequences_(conv),
        counts_(drafts.counts),
        row_of_(drafts.windows.row_of),
        window_rows_(drafts.windows.rows),
        spare_columns_(at_most(spare_columns(conv), INT32_MAX - 1)),
        max_length_(sequences_.entry_length()),
        has_windows_(drafts.windows.is_given) {
    if (!drafts.history_at_front) {
      read_column_ = write_column_ = {spare_columns_, -1};
    } else if (keeps_every_token(drafts)) {
      read_column_ = {-1, 1};
      write_column_ = {-1, 0};
      max_length_ = at_most(spare_columns_ + 1, max_length_);
    }
    if (has_windows_) max_length_ = at_most(drafts.windows.steps, max_length_);
  }

  CONV_INLINE const SequenceFinder& sequences() const { return sequences_; }
  int max_length() const { return max_length_; }  // a longer sequence gets kBadSlot

  template <bool kWindows = true>
  CONV_INLINE Indices locate(uint32_t sequence) const {
    const bool is_real = sequences_.is_real(sequence);
    return {sequences_.locate(sequence), counts_.locate(0, is_real, sequence),
            row_of_.locate(sequence, is_real && kWindows, sequence)};
  }

  template <bool kWindows = true>
  CONV_INLINE DraftSequence find(const Indices& indices) const {
    SequenceFinder::Found found = sequences_.find(indices);
    const uint32_t read_column = read_column_.at(indices.count.small_value());
    const int64_t row = kWindows && has_windows_ ? indices.window_row.value() : -1;
    const bool fits = read_column <= static_cast<uint32_t>(spare_columns_) &&
                      found.length <= max_length_ && (!kWindows || row < window_rows_);
    if (found.status == Status::kLive && !fits) found.status = Status::kBadSlot;
    return {found, read_column, static_cast<int>(write_column_.at(found.length)), row};
  }

  CONV_INLINE DraftSequence operator()(uint32_t sequence) const {
    Indices indices = locate(sequence);
    indices.load();
    return find(indices);
  }

 private:
  struct Linear {
    int base, step;

    // Unsigned, so that a wrong count wraps around to a column past the slot.
    CONV_INLINE uint32_t at(uint32_t value) const { return base + step * value; }
  };

  static int at_most(int64_t value, int limit) {
    return value < limit ? static_cast<int>(value) : limit;
  }

  SequenceFinder sequences_;
  IndexWords counts_, row_of_;
  int64_t window_rows_;
  int spare_columns_, max_length_;
  Linear read_column_ = {0, 0};    // by the count
  Linear write_column_ = {0, -1};  // by the length
  bool has_windows_;
};

struct Links {
  int first_child, next_sibling;
};

// Finds a token's parent by following the sibling links back to the first child. Returns 0 for the
// root, and for a token that no link reaches.
template <typename LinksOf>
CONV_INLINE int linked_parent(int token, LinksOf links_of) {
  for (int earlier = token - 1; earlier > 0; --earlier) {
    const Links links = links_of(earlier);
    if (links.first_child == token) return earlier;
    if (links.next_sibling == token) token = earlier;
  }
  return 0;
}

constexpr int kWrongParent = INT32_MIN;

// Which token follows which. With no parents, every sequence is a chain.
class DraftTree {
 public:
  struct LinkIndices {
    Index child, sibling;

    CONV_INLINE void load() { child.load(), sibling.load(); }
    CONV_INLINE Links links() const { return {child.small_value(), sibling.small_value()}; }
  };

  explicit DraftTree(const Drafts& drafts)
      : parents_(drafts.parents),
        first_child_(drafts.first_child),
        next_sibling_(drafts.next_sibling) {}

  CONV_INLINE bool is_chain() const { return !parents_; }
  CONV_INLINE bool has_links() const { return static_cast<bool>(first_child_); }

  // The position before `position` on its path, or kWrongParent.
  CONV_INLINE int before(const DraftSequence& sequence, int position) const {
    if (is_chain() || position <= 0) return position - 1;
    const int parent = parents_.load(sequence.batch, sequence.begin + position).small_value();
    return parent >= 0 && parent < position ? parent : kWrongParent;
  }

  // Whether an entry of `parents` is not an earlier token. linked_parent can't give such a one.
  CONV_INLINE bool has_wrong_parent(const DraftSequence& sequence) const {
    for (int token = 1; !is_chain() && !has_links() && token < sequence.length; ++token) {
      if (before(sequence, token) == kWrongParent) return true;
    }
    return false;
  }

  CONV_INLINE LinkIndices locate_links(bool wanted, uint32_t batch, int token) const {
    return {first_child_.locate(0, wanted, batch, token),
            next_sibling_.locate(0, wanted, batch, token)};
  }

  CONV_INLINE void store_parent(uint32_t batch, int token, int parent) const {
    parents_.store(batch, token, parent);
  }

  CONV_INLINE void fill_parent(uint32_t batch, int token) const {
    const auto links_of = [&](int earlier) {
      return LinkIndices{first_child_.load(batch, earlier), next_sibling_.load(batch, earlier)}
          .links();
    };
    store_parent(batch, token, linked_parent(token, links_of));
  }

 private:
  IndexWords parents_, first_child_, next_sibling_;
};

}  // namespace causal_conv1d
