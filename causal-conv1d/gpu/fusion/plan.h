// Which fused calls the kernels can take.
#pragma once

#include <algorithm>

#include "../common/layout.h"

namespace causal_conv1d::gpu {

// Returns `wanted` if the fusion's kernels are compiled for it, and otherwise one that they are.
CONV_INLINE constexpr Activation compiled_activation(Fusion fusion, Activation wanted) {
  if (fusion == Fusion::kNone) return wanted;
  const FusionTraits traits = traits_of(fusion);
  const bool is_silu = !traits.identity || (traits.silu && wanted == Activation::kSilu);
  return is_silu ? Activation::kSilu : Activation::kIdentity;
}

// Whether the outputs of a call allow `channels` for each thread. They do if it is not fused.
inline bool fits_parts(const Call& call, int channels) {
  // A normalised head is one group of lanes, which add it up by shuffles.
  const int head_size = traits_of(call.fusion()).lanes * channels;
  const Part *begin = call.outputs.parts, *end = begin + call.outputs.part_count;
  const bool has_heads = std::any_of(begin, end, [](const Part& part) { return part.head_size; });
  return std::all_of(begin, end, [&](const Part& part) {
    // With heads, every part must be whole lane groups, or a later head would straddle two.
    return part.channels % (has_heads ? head_size : channels) == 0 &&
           part.channels <= INT32_MAX / kMaxParts &&
           (part.head_size == 0 || part.head_size == head_size) &&
           vectorizes_channels(part.view, channels) &&
           part.view.time_stride <=
               INT32_MAX / size_of(part.view.dtype) / call.conv.filter.dilation;
  });
}

}  // namespace causal_conv1d::gpu
