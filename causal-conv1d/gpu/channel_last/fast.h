// What the dense forward and backward share. They serve the commonest channel-last call, with as
// few instructions as they can: undilated, and each row of `x` one sequence or packed.
#pragma once

#include "boundaries.h"
#include "tile.h"

namespace causal_conv1d::gpu {

inline bool is_dense(const Conv& conv) {
  const States& states = conv.states;
  const IndexView& ids = conv.seq_idx;
  if (states.slot_of || states.has_values || states.ring_position) return false;
  if (ids && (ids.type != IndexType::kInt32 || ids.time_stride != 1)) return false;
  if (conv.cu_seqlens && (states.values || conv.sequences >= kMostSharedOffsets)) return false;
  // unmasked_taps takes two taps for granted.
  return conv.filter.width > 1 && conv.filter.width <= (is_varlen(conv) ? kFewTaps : kMaxWindow) &&
         conv.filter.dilation == 1 && conv.batch_size * conv.channels * conv.length <= INT32_MAX;
}

}  // namespace causal_conv1d::gpu
