// What the plan knows of the fusions.
#pragma once

#include <algorithm>

#include "../common/layout.h"

namespace causal_conv1d::gpu {

// A normalised head is one group of lanes, which add it up by shuffles.
constexpr int kHeadLanes = 32, kHeadLaneChannels = 4;

// The neighbouring threads that must have the same tokens.
CONV_INLINE constexpr int lanes_of(Fusion fusion) {
  return fusion == Fusion::kSplit ? kHeadLanes : 1;
}

// A channel-last thread's. With more, the slices of a gated `x` would overflow its registers.
constexpr int fused_channels(Fusion fusion) {
  return fusion == Fusion::kSplit ? kHeadLaneChannels : 2;
}

// A fused kernel is compiled only for the activations that its models use, which halves the time
// that it adds to a build. This returns the nearest of those.
CONV_INLINE constexpr Activation compiled_activation(Fusion fusion, Activation wanted) {
  if (fusion == Fusion::kNone) return wanted;
  const bool is_silu =
      fusion == Fusion::kSplit || (fusion == Fusion::kResidual && wanted == Activation::kSilu);
  return is_silu ? Activation::kSilu : Activation::kIdentity;
}

// Whether the convolution's inputs, and so its states, are other values than those of `x`.
CONV_INLINE constexpr bool has_prologue(Fusion fusion) { return fusion == Fusion::kGated; }

// Whether the outputs of a call allow `channels` for each thread. They do if it is not fused.
inline bool fits_parts(const Call& call, int channels) {
  constexpr int kHeadSize = kHeadLanes * kHeadLaneChannels;
  const Part *begin = call.fused.parts, *end = begin + call.fused.part_count;
  const bool has_heads = std::any_of(begin, end, [](const Part& part) { return part.head_size; });
  return std::all_of(begin, end, [&](const Part& part) {
    // Beside a head, other parts are whole lane groups too, or a later head would straddle two.
    return part.channels % (has_heads ? kHeadSize : channels) == 0 &&
           part.channels <= INT32_MAX / kMaxParts &&
           (part.head_size == 0 || part.head_size == kHeadSize) &&
           vectorizes_channels(part.view, channels) &&
           part.view.time_stride <=
               INT32_MAX / size_of(part.view.dtype) / call.conv.filter.dilation;
  });
}

}  // namespace causal_conv1d::gpu
