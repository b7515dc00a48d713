// Finds a sequence for a latency-bound GPU thread: `locate` its indices, load them all at once,
// issue other loads, and then `find`. sequence_at would stall on each index in turn.
#pragma once

#include "index_words.h"
#include "sequence.h"

namespace causal_conv1d {

// Needs a batch entry of at most INT32_MAX tokens, and `slot_of` where there is a `pad_slot`. No
// index value leads outside a tensor.
class SequenceFinder {
 public:
  struct Indices {
    uint32_t sequence;
    Index begin, end, slot;

    CONV_INLINE void load() { begin.load(), end.load(), slot.load(); }
  };

  struct Found {
    uint32_t batch;  // its entry of `x`
    uint32_t begin;  // its first token in that entry
    int length;
    Status status;
    int64_t slot;
  };

  explicit SequenceFinder(const Conv& conv)
      : offsets_(conv.cu_seqlens),
        slot_of_(conv.states.slot_of),
        slots_(conv.states.slots),
        pad_slot_(conv.states.pad_slot),
        sequences_(static_cast<uint32_t>(conv.sequences)),
        length_(static_cast<int>(conv.length)) {}

  // Whether it is one of the call's own, and not the padding after them.
  CONV_INLINE bool is_real(uint32_t sequence) const { return sequence < sequences_; }
  CONV_INLINE int entry_length() const { return length_; }

  // `sequence` is below sequences_with_padding(conv).
  CONV_INLINE Indices locate(uint32_t sequence) const {
    return {sequence, offsets_.locate(0, true, sequence),
            offsets_.locate(length_, is_real(sequence), sequence + 1),
            slot_of_.locate(sequence, is_real(sequence), sequence)};
  }

  CONV_INLINE Found find(const Indices& indices) const {
    const int begin = within(indices.begin.low, 0, indices.sequence == 0 ? 0 : length_);
    const int end = within(indices.end.low, begin, length_);
    const int64_t slot = is_real(indices.sequence) ? indices.slot.value() : -1;
    return {offsets_ ? 0 : indices.sequence, static_cast<uint32_t>(begin), end - begin,
            slot_status(slot, slots_, pad_slot_), slot};
  }

  // Whether a sequence's two offsets are in order and within `x`, and the first sequence's is 0.
  CONV_INLINE bool has_right_offsets(const Indices& indices) const {
    const uint32_t begin = indices.begin.low, end = indices.end.low;
    const uint32_t high_words = (indices.begin.high | indices.end.high) * indices.end.is_int64;
    return (begin <= (indices.sequence == 0 ? 0 : end)) & (end <= static_cast<uint32_t>(length_)) &
           (high_words == 0);
  }

  // A short kernel can't afford to read all the offsets, so a sequence sees its own and the next.
  CONV_INLINE Index locate_next_end(uint32_t sequence) const {
    return offsets_.locate(length_, is_real(sequence + 1), sequence + 2);
  }
  CONV_INLINE bool sees_right_offsets(const Indices& indices, const Index& next_end) const {
    return has_right_offsets(indices) & (next_end.low >= indices.end.low);
  }

  // Makes a sequence that sees wrong offsets a bad slot. Those of the padding after the last live
  // sequence may be stale, and could lay it over live tokens, so padding is cut to begin after
  // those.
  CONV_INLINE void check_offsets(Found& found, const Indices& indices) const {
    if (!offsets_) return;
    const uint32_t sequence = indices.sequence;
    const bool is_right = has_right_offsets(indices);
    const bool next_decreases =
        is_real(sequence + 1) && offsets_.load(sequence + 2).low < indices.end.low;
    if (is_right && !next_decreases && found.status == Status::kLive) return;

    const bool may_be_stale = found.status == Status::kPadding && sequences_ > 0;
    if ((!is_right && !may_be_stale) ||
        ((!is_right || next_decreases) && is_real(nearest_live(sequence, 1))))
      found.status = Status::kBadSlot;
    if (found.status != Status::kPadding) return;
    const uint32_t live = nearest_live(sequence, -1);
    if (!is_real(live)) return;
    const int end = found.begin + found.length;
    found.begin = within(offsets_.load(live + 1).low, found.begin, end);
    found.length = end - found.begin;
  }

 private:
  // The nearest sequence in `direction` that is not padding, or else an index that fails is_real.
  CONV_INLINE uint32_t nearest_live(uint32_t sequence, int direction) const {
    do {
      sequence += direction;
    } while (is_real(sequence) && slot_of_ &&
             slot_status(slot_of_.load(sequence).value(), slots_, pad_slot_) == Status::kPadding);
    return sequence;
  }

  static CONV_INLINE int within(int value, int low, int high) {
    const int raised = value > low ? value : low;
    return raised < high ? raised : high;
  }

  IndexWords offsets_, slot_of_;
  int64_t slots_, pad_slot_;
  uint32_t sequences_;
  int length_;
};

}  // namespace causal_conv1d
