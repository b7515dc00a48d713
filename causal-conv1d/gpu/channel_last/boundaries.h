// Which taps count in a run of kTokens tokens of a varlen batch. The fast kernels work that out
// for themselves, which saves the launch that makes tap masks.
//
// Each kind of Varlen has a class with the same members. Its constructor and `load` only issue
// loads, so call them early. The whole block then calls `share` once, before anything else.
#pragma once

#include "../../index_words.h"
#include "../common/filter.h"
#include "../common/indexing.h"
#include "../common/lanes.h"
#include "../common/padding.h"
#include "plan.h"

namespace causal_conv1d::gpu {

struct VarlenIndex {
  IndexView seq_idx, cu_seqlens;
  int sequences, length;
  IndexWords slot_of;
  int64_t slots, pad_slot;

  explicit VarlenIndex(const Conv& conv)
      : seq_idx(conv.seq_idx),
        cu_seqlens(conv.cu_seqlens),
        sequences(static_cast<int>(conv.sequences)),
        length(static_cast<int>(conv.length)),
        slot_of(conv.states.slot_of),
        slots(conv.states.slots),
        pad_slot(conv.states.pad_slot) {}
};

template <int kTaps>
struct TokenMasks {
  uint32_t tokens_by_lag[kTaps] = {};  // bit t: the tap at this lag counts at token t

  CONV_DEVICE TapMask operator[](int token) const {
    TapMask taps = 0;
#pragma unroll
    for (int lag = 0; lag < kTaps; ++lag) taps |= (tokens_by_lag[lag] >> token & 1) << lag;
    return taps;
  }
};

// With kSlots, a sequence's slot may mark it as padding or as wrong.
template <Varlen kVarlen, int kTaps, int kTokens, bool kSlots = false>
struct Boundaries {
  CONV_DEVICE explicit Boundaries(const VarlenIndex&) {}
  // Moves to the run that starts at token `first`.
  CONV_DEVICE void load(uint32_t /*batch*/, int /*first*/) {}
  // With kChecks, returns false if the index is wrong.
  template <bool kChecks>
  CONV_DEVICE bool share() const {
    return true;
  }
  // Whether every tap counts at every token of the run.
  CONV_DEVICE bool none_in_reach() const { return true; }
  // Only after `none_in_reach`.
  CONV_DEVICE TokenMasks<kTaps> masks() const { return {}; }
};

// Compares the ids of the tokens with those that they reach back to, by the rule of same_id.
template <int kTaps, int kTokens>
class Boundaries<Varlen::kSeqIdx, kTaps, kTokens> {
 public:
  CONV_DEVICE explicit Boundaries(const VarlenIndex& index) : seq_idx_(index.seq_idx) {}

  CONV_DEVICE void load(uint32_t batch, int first) {
    const int32_t* ids = ids_at(batch, first);
#pragma unroll
    for (int i = -kHistory; i < kTokens; ++i) ids_[kHistory + i] = ids[i < 0 ? max(i, -first) : i];
  }

  template <bool kChecks>
  CONV_DEVICE bool share() const {
    return true;
  }

  CONV_DEVICE bool none_in_reach() const {
    int32_t differences = 0;
#pragma unroll
    for (int i = 1; i < kHistory + kTokens; ++i) differences |= ids_[i] ^ ids_[0];
    // Left to see it, a compiler makes a comparison of each id. Padding differs in its sign.
    return opaque(differences | (ids_[0] & INT32_MIN)) == 0;
  }

  CONV_DEVICE TokenMasks<kTaps> masks() const {
    TokenMasks<kTaps> masks;
#pragma unroll
    for (int i = 0; i < kTokens * kTaps; ++i) {
      const int token = i / kTaps, lag = i % kTaps;
      const int32_t id = ids_[kHistory + token];
      if (id >= 0 && ids_[kHistory + token - lag] == id) masks.tokens_by_lag[lag] |= 1 << token;
    }
    return masks;
  }

 protected:
  static constexpr int kHistory = kTaps - 1;

  CONV_DEVICE const int32_t* ids_at(uint32_t batch, int token) const {
    const uint32_t offset = batch * static_cast<uint32_t>(seq_idx_.batch_stride) + token;
    return opaque(static_cast<const int32_t*>(seq_idx_.data) + offset);
  }

  const IndexView& seq_idx_;
  int32_t ids_[kHistory + kTokens];
};

// The same where 32 lanes have the same tokens, as a norm's do. Each then holds only one id.
template <int kTaps, int kTokens>
class LaneBoundaries : public Boundaries<Varlen::kSeqIdx, kTaps, kTokens> {
 public:
  using Base = Boundaries<Varlen::kSeqIdx, kTaps, kTokens>;
  using Base::Base;

  CONV_DEVICE void load(uint32_t batch, int first) {
    const int nth = min(static_cast<int>(threadIdx.x % 32 / (32 / kGathered)), kIds - 1);
    own_ = *this->ids_at(batch, max(first - Base::kHistory + nth, 0));
  }

  CONV_DEVICE bool none_in_reach() const {
    return all_lanes(own_ == bit_cast<int32_t>(broadcast<32, 0>(bit_cast<float>(own_))) &&
                     own_ >= 0);
  }

  CONV_DEVICE TokenMasks<kTaps> masks() {
    float ids[kGathered];
    gather_results<32>(bit_cast<float>(own_), ids);
    copy_bytes<sizeof this->ids_>(this->ids_, ids);
    return Base::masks();
  }

 private:
  static constexpr int kIds = Base::kHistory + kTokens, kGathered = 16;
  static_assert(kIds <= kGathered);

  int32_t own_;
};

// On a busy card, each step of a binary search in global memory would take as long as loading the
// tokens does. So the block copies all the offsets to shared memory, and searches there.
template <int kTaps, int kTokens, bool kSlots>
class Boundaries<Varlen::kCuSeqlens, kTaps, kTokens, kSlots> {
 public:
  CONV_DEVICE explicit Boundaries(const VarlenIndex& index)
      : index_(index), sequences_(index.sequences) {
    // The low word of either type holds a valid offset. A wrong one leads to no wrong access.
    const IndexView& offsets = index.cu_seqlens;
    const bool is_int64 = offsets.type == IndexType::kInt64;
    const int64_t stride = offsets.batch_stride * (is_int64 ? 2 : 1);
    const int entry = threadIdx.x;
    const int32_t* words = static_cast<const int32_t*>(offsets.data) + entry * stride;
    if (entry <= sequences_) own_[0] = words[0];
    if (entry <= sequences_ && is_int64) own_high_word_ = words[1];
    if (entry <= sequences_ && entry > 0) before_own_ = words[-stride];
    if (has_many()) {
#pragma unroll
      for (int i = 1; i < kEach; ++i) {
        if (i * kThreads + entry <= sequences_) own_[i] = words[i * kThreads * stride];
      }
    }
    own_slot_ = index.slot_of.locate(0, kSlots && entry < sequences_, entry);
    own_slot_.load();
  }

  CONV_DEVICE void load(uint32_t, int first) {
    if (first < first_) clear_end_ = 0;
    first_ = first;
  }

  template <bool kChecks>
  CONV_DEVICE bool share() {
    __shared__ int32_t offsets[kMaxSharedOffsets];
    offsets_ = opaque_shared(offsets);
    const auto share_status = [&](int sequence, const Index& slot) {
      if (kSlots && index_.slot_of)
        statuses()[sequence] = slot_status(slot.value(), index_.slots, index_.pad_slot);
    };
    offsets_[threadIdx.x] = max(own_[0], -1);
    share_status(threadIdx.x, own_slot_);
    const uint32_t own = own_[0], most = threadIdx.x == 0 ? 0 : index_.length;
    const bool is_suspect = (own < before_own_) | (own > most) | (own_high_word_ != 0);
    if (has_many()) {
#pragma unroll
      for (int i = 1; i < kEach; ++i) offsets_[i * kThreads + threadIdx.x] = max(own_[i], -1);
#pragma unroll 1
      for (int i = kThreads + threadIdx.x; kSlots && index_.slot_of && i < sequences_;
           i += kThreads)
        share_status(i, index_.slot_of.load(i));
    }
    if constexpr (!kChecks) return __syncthreads(), true;
    // A second barrier would slow a short prefill, so this one also tells if a closer look is due.
    return !CONV_RARELY(__syncthreads_or(is_suspect || has_many())) || !are_wrong();
  }

  // A run needs no search if it follows a clear one within its sequence. Any other finds its first
  // token's sequence, for `masks`.
  CONV_DEVICE bool none_in_reach() {
    if (static_cast<uint32_t>(first_) < clear_end_) return true;
    sequence_ = last_start_up_to(first_, sequences_ + 1, [&](int i) { return offsets_[i]; });
    const bool is_clear = sequence_ < sequences_ && start_of(sequence_) <= 1 - kTaps &&
                          start_of(sequence_ + 1) >= kTokens &&
                          status_of(sequence_) == Status::kLive;
    clear_end_ = is_clear ? offsets_[sequence_ + 1] - kTokens + 1 : 0;
    return is_clear;
  }

  CONV_DEVICE TokenMasks<kTaps> masks() const {
    TokenMasks<kTaps> masks;
#pragma unroll 1
    for (int i = sequence_; i < sequences_ && start_of(i) < kTokens; ++i) {
      const Status status = status_of(i);
#pragma unroll
      for (int lag = 0; lag < kTaps; ++lag) {
        // A bad slot's tokens get a partial mask, so the tiles leave them to the state blocks.
        if (status == Status::kLive || (status == Status::kBadSlot && lag == 0))
          masks.tokens_by_lag[lag] |=
              bits_before(start_of(i + 1)) & ~bits_before(start_of(i) + lag);
      }
    }
    return masks;
  }

 private:
  static constexpr int kEach = kMaxSharedOffsets / kThreads;

  // Whether a thread has more than one offset.
  CONV_DEVICE bool has_many() const { return sequences_ >= kThreads; }

  CONV_DEVICE bool are_wrong() {
    const auto is_right = [&](int entry) {
      const int offset = offsets_[entry];
      if (index_.cu_seqlens.type == IndexType::kInt64 && index_.cu_seqlens(entry) != offset)
        return false;
      return entry == 0 ? offset == 0 : offset >= offsets_[entry - 1] && offset <= index_.length;
    };
    int first_wrong = threadIdx.x;
#pragma unroll 1
    while (first_wrong <= sequences_ && is_right(first_wrong)) first_wrong += kThreads;
    if constexpr (!kSlots) return __syncthreads_or(first_wrong <= sequences_);
    return offsets_are_wrong(first_wrong, sequences_,
                             [&](int i) { return status_of(i) != Status::kPadding; });
  }

  static CONV_DEVICE uint32_t bits_before(int token) {
    return (1u << min(max(token, 0), kTokens)) - 1;
  }
  // Counted from the run's first token.
  CONV_DEVICE int start_of(int sequence) const { return offsets_[sequence] - first_; }

  static CONV_DEVICE Status* statuses() {
    __shared__ Status statuses[kMaxSharedOffsets];
    return statuses;
  }
  CONV_DEVICE Status status_of(int sequence) const {
    return kSlots && index_.slot_of ? statuses()[sequence] : Status::kLive;
  }

  const VarlenIndex& index_;
  int sequences_, first_ = 0, sequence_;
  uint32_t clear_end_ = 0;  // runs from the last clear one up to here are clear too
  // This thread's part of the offsets, and the first of its slots, until it shares them.
  int32_t own_[kEach] = {};
  uint32_t own_high_word_ = 0, before_own_ = 0;  // of the first
  Index own_slot_;
  int32_t* offsets_;
};

}  // namespace causal_conv1d::gpu
