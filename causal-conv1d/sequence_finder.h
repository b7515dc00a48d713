// Finds a sequence in steps, for a GPU thread whose waits set its speed: `locate` its indices, load
// them all, issue other loads, and then `find`. sequence_at waits for each index in turn.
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
    const int begin = within(indices.begin.low, 0, length_);
    const int64_t slot = is_real(indices.sequence) ? indices.slot.value() : -1;
    return {offsets_ ? 0 : indices.sequence, static_cast<uint32_t>(begin),
            within(indices.end.low, begin, length_) - begin, slot_status(slot, slots_, pad_slot_),
            slot};
  }

 private:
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
