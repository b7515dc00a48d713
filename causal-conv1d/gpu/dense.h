// What the dense forward and backward share. They serve the commonest channel-last call, with as
// few instructions as they can: undilated, and each row of `x` one sequence or packed by `seq_idx`.
#pragma once

#include "channel_last.h"

namespace causal_conv1d::gpu {

// The narrower window, and the only one that takes `seq_idx`.
constexpr int kFewTaps = 4;

inline bool is_dense(const Conv& conv) {
  const States& states = conv.states;
  const IndexView& ids = conv.seq_idx;
  if (conv.cu_seqlens || states.slot_of || states.has_values || states.ring_position) return false;
  if (ids && (ids.type != IndexType::kInt32 || ids.time_stride != 1)) return false;
  // plain_taps takes two taps for granted.
  return conv.filter.width > 1 && conv.filter.width <= (ids ? kFewTaps : kMaxWindow) &&
         conv.filter.dilation == 1 && conv.rows * conv.channels * conv.length <= INT32_MAX;
}

// The ids of a few rows and of those that they reach back to. Comparing so few costs no more than
// reading masks, and saves the launch that makes those.
template <int kRows>
class RowIds {
 public:
  CONV_DEVICE RowIds(const IndexView& seq_idx, uint32_t row, int first)
      : ids_(static_cast<const int32_t*>(seq_idx.data) + row * seq_idx.row_stride + first),
        first_(first) {
#pragma unroll
    for (int i = -kEarlier; i < kRows; ++i) {
      if (exists(i)) held_[kEarlier + i] = ids_[i];
    }
  }

  // Whether every tap counts in every row.
  CONV_DEVICE bool are_plain() const {
    const int32_t id = held_[kEarlier];
    int32_t differences = 0;
#pragma unroll
    for (int i = -kEarlier; i < kRows; ++i) {
      if (exists(i)) differences |= held_[kEarlier + i] ^ id;
    }
    return id >= 0 && differences == 0;
  }

  // By the rule of same_id.
  CONV_DEVICE TapMask taps_at(int row) const {
    TapMask taps = 0;
#pragma unroll
    for (int lag = 0; lag < kFewTaps; ++lag)
      taps |= (ids_[max(row - lag, -first_)] == ids_[row]) << lag;
    return ids_[row] >= 0 ? taps : 0;
  }

 private:
  static constexpr int kEarlier = kFewTaps - 1;

  CONV_DEVICE bool exists(int i) const { return i >= 0 || -i <= first_; }

  const int32_t* ids_;
  int first_;
  int32_t held_[kEarlier + kRows] = {};
};

// Stands in where there is no `seq_idx`.
struct NoIds {
  CONV_DEVICE NoIds(const IndexView&, uint32_t, int) {}
  CONV_DEVICE bool are_plain() const { return true; }
  CONV_DEVICE TapMask taps_at(int) const { return 0; }
};

template <bool kPacked, int kRows>
using IdsOf = std::conditional_t<kPacked, RowIds<kRows>, NoIds>;

}  // namespace causal_conv1d::gpu
