// The kernels for draft tokens. common/kernel.h explains the members.
//
// A thread owns a few channels of one sequence, and takes its tokens in turn. A block has
// neighbouring channels of one sequence.
#pragma once

#include "../../draft.h"
#include "../common/kernel.h"
#include "../fusion/plan.h"

namespace causal_conv1d::gpu {

constexpr Options kDraftOptions =
    kDilation | kCuSeqlens | kStates | kVarlenStates | kSlots | kKeepsPadding;

// The width of the instance that takes any filter with a history of up to 7, and any strides.
constexpr int kAnyWidth = 0;

CONV_INLINE constexpr int fast_draft_channels(int width) {
  return width == kAnyWidth ? 1 : width <= kSmallStencil ? 4 : 2;
}

// The pool and the windows have the type of `x`.
struct FastDraft : SequenceLaunch {
  static constexpr const char* kName = "fast_draft";
  static constexpr Options kSupports = kDraftOptions | kFused | kInPlace;
  // An instance for trees also takes windows, with a tree or a chain.
  static constexpr const char* kKeyNames = "width pool float32_filter trees fusion";
  template <int kWidth, bool kFloatFilter = false, Fusion kFusion = Fusion::kNone>
  using Chains = Instance<k16Bit, kWidth, ColumnAccess::kByColumn, kFloatFilter, false, kFusion>;
  using Compiled = InstanceList<
      // vLLM: most models, LFM2, LFM3, and Kimi and GLM
      Chains<4>, Chains<3>, Chains<7>, Chains<4, true>,
      // SGLang's trees: most models, and Kimi and GLM
      Instance<k16Bit, 4, ColumnAccess::kAsMatrix, false, true>,
      Instance<k16Bit, 4, ColumnAccess::kByColumn, true, true>,
      // causal_conv1d_draft on a contiguous pool, in float32 or with dilation
      Instance<kAnyType, kAnyWidth, ColumnAccess::kByElement, false, true>,
      // LFM2, LFM3, and Qwen3-Next with its kin
      Chains<3, false, Fusion::kGated>, Chains<7, false, Fusion::kGated>,
      Chains<4, false, Fusion::kSplit>>;

  bool scatters_windows;  // their layout is not the pool's, so they are stored by elements

  static std::optional<FastDraft> plan(const Call&, const Card&);
};

// Any history and any mix of types.
struct GeneralDraft : SequenceLaunch {
  static constexpr const char* kName = "general_draft";
  static constexpr Options kSupports = kDraftOptions | kOtherActivation;

  static std::optional<GeneralDraft> plan(const Call&, const Card&);
};

}  // namespace causal_conv1d::gpu
