// The table of fusions: the elementwise steps around a convolution, which docs/api.md defines.
#pragma once

#include "activation.h"

namespace causal_conv1d {

// The values are the `fusion` argument of the ops.
enum class Fusion : int32_t { kNone, kGated, kResidual, kSplit, kCount };

struct FusionTraits {
  // `x` and `dx` are so many slices side by side, each with the convolution's channels. `Conv::x`
  // is the first.
  int slices;
  bool has_prologue;    // the convolution's inputs, and so its states, are not the values of `x`
  bool has_parts;       // it may have several outputs
  int channels;         // of a channel-last GPU thread. More slices or channels take more registers
  int lanes;            // neighbouring GPU threads that must have the same tokens, to shuffle
  bool identity, silu;  // the activations that its models use. Compiling no other saves build time

  bool out_may_be_x() const { return slices == 1 && !has_parts; }
};

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"  // A fusion without a row doesn't compile.
CONV_INLINE constexpr FusionTraits traits_of(Fusion fusion) {
  // clang-format off
  switch (fusion) {             // slices prologue parts  channels lanes identity silu
    case Fusion::kGated:    return {3,    true,    false, 2,       1,    true,    false};
    case Fusion::kResidual: return {1,    false,   false, 2,       1,    true,    true};
    case Fusion::kSplit:    return {1,    false,   true,  4,       32,   false,   true};
    case Fusion::kNone: case Fusion::kCount: break;
  }
  return {1, false, false, /*the plan chooses*/ 0, 1, true, true};
  // clang-format on
}
#pragma GCC diagnostic pop

}  // namespace causal_conv1d
