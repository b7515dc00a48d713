// Which taps count in a few neighbouring rows of a packed batch, with no launch that makes masks.
//
// Each way of packing has a class with the same members. Its constructor and `turn_to` only ask for
// memory, so call them early. The whole block then calls `share` once, before the first
// `none_in_reach`.
#pragma once

#include "../common/filter.h"
#include "../common/scheduler.h"

namespace causal_conv1d::gpu {

// The narrower window, and the only one that takes packed sequences.
constexpr int kFewTaps = 4;
constexpr int kMostSharedOffsets = 4 * kThreads;

enum class Varlen { kNone, kSeqIdx, kCuSeqlens };

struct VarlenIndex {
  IndexView seq_idx, cu_seqlens;
  int sequences;

  explicit VarlenIndex(const Conv& conv)
      : seq_idx(conv.seq_idx),
        cu_seqlens(conv.cu_seqlens),
        sequences(static_cast<int>(conv.sequences)) {}
};

struct TokenMasks {
  uint32_t tokens_by_lag[kFewTaps] = {};

  CONV_DEVICE TapMask operator[](int row) const {
    TapMask taps = 0;
#pragma unroll
    for (int lag = 0; lag < kFewTaps; ++lag) taps |= (tokens_by_lag[lag] >> row & 1) << lag;
    return taps;
  }
};

template <Varlen kVarlen, int kRows>
struct Boundaries {
  CONV_DEVICE explicit Boundaries(const VarlenIndex&) {}
  CONV_DEVICE void turn_to(uint32_t /*row*/, int /*first*/) {}
  CONV_DEVICE void share() const {}
  // Whether every tap counts in every row.
  CONV_DEVICE bool none_in_reach() const { return true; }
  // Only after `none_in_reach`.
  CONV_DEVICE TokenMasks taps() const { return {}; }
};

// Compares the ids of the rows and of those that they reach back to, by the rule of same_id.
template <int kRows>
class Boundaries<Varlen::kSeqIdx, kRows> {
 public:
  CONV_DEVICE explicit Boundaries(const VarlenIndex& batch) : seq_idx_(batch.seq_idx) {}

  CONV_DEVICE void turn_to(uint32_t row, int first) {
    const int32_t* ids =
        static_cast<const int32_t*>(seq_idx_.data) + row * seq_idx_.batch_stride + first;
#pragma unroll
    for (int i = -kEarlier; i < kRows; ++i) ids_[kEarlier + i] = ids[i < 0 ? max(i, -first) : i];
  }

  CONV_DEVICE void share() const {}

  CONV_DEVICE bool none_in_reach() const {
    int32_t differences = 0;
#pragma unroll
    for (int i = 1; i < kEarlier + kRows; ++i) differences |= ids_[i] ^ ids_[0];
    return ids_[0] >= 0 && differences == 0;
  }

  CONV_DEVICE TokenMasks taps() const {
    TokenMasks taps;
#pragma unroll
    for (int i = 0; i < kRows * kFewTaps; ++i) {
      const int row = i / kFewTaps, lag = i % kFewTaps;
      const int32_t id = ids_[kEarlier + row];
      if (id >= 0 && ids_[kEarlier + row - lag] == id) taps.tokens_by_lag[lag] |= 1 << row;
    }
    return taps;
  }

 private:
  static constexpr int kEarlier = kFewTaps - 1;

  const IndexView& seq_idx_;
  int32_t ids_[kEarlier + kRows];
};

// On a busy card, each step of a search in global memory would take as long as loading the rows
// does. So the block loads all the offsets beside its rows, and searches its copy.
template <int kRows>
class Boundaries<Varlen::kCuSeqlens, kRows> {
 public:
  CONV_DEVICE explicit Boundaries(const VarlenIndex& batch) : sequences_(batch.sequences) {
    // The low word of either type holds a valid offset, and any other value is harmless.
    const IndexView& offsets = batch.cu_seqlens;
    const int64_t stride = offsets.batch_stride * (offsets.type == IndexType::kInt64 ? 2 : 1);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int index = i * kThreads + threadIdx.x;
      if (index <= sequences_) own_[i] = static_cast<const int32_t*>(offsets.data)[index * stride];
    }
  }

  CONV_DEVICE void turn_to(uint32_t, int first) { first_ = first; }

  CONV_DEVICE void share() {
    __shared__ int32_t offsets[kMostSharedOffsets];
    offsets_ = opaque_shared(offsets);
#pragma unroll
    for (int i = 0; i < kEach; ++i) offsets_[i * kThreads + threadIdx.x] = max(own_[i], 0);
    __syncthreads();
  }

  // Also finds the first row's sequence, for `taps`.
  CONV_DEVICE bool none_in_reach() {
    index_ = last_start_before(first_, sequences_ + 1, [&](int i) { return offsets_[i]; });
    return index_ < sequences_ && from_first(index_) <= 1 - kFewTaps &&
           from_first(index_ + 1) >= kRows;
  }

  CONV_DEVICE TokenMasks taps() const {
    TokenMasks taps;
#pragma unroll 1
    for (int i = index_; i < sequences_ && from_first(i) < kRows; ++i) {
#pragma unroll
      for (int lag = 0; lag < kFewTaps; ++lag)
        taps.tokens_by_lag[lag] |=
            rows_before(from_first(i + 1)) & ~rows_before(from_first(i) + lag);
    }
    return taps;
  }

 private:
  static constexpr int kEach = kMostSharedOffsets / kThreads;

  static CONV_DEVICE uint32_t rows_before(int row) { return (1u << min(max(row, 0), kRows)) - 1; }
  CONV_DEVICE int from_first(int index) const { return offsets_[index] - first_; }

  int sequences_, first_, index_;
  int32_t own_[kEach] = {};
  int32_t* offsets_;
};

}  // namespace causal_conv1d::gpu
