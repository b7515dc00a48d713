// The kernels for draft tokens. common/kernel.h explains the members.
//
// A thread owns a few channels of one sequence, and takes its tokens in turn. A block has
// neighbouring channels of one sequence.
#pragma once

#include "../../draft.h"
#include "../common/kernel.h"
#include "../common/tiling.h"
#include "../fusion/plan.h"

namespace causal_conv1d::gpu {

constexpr Options kDraftOptions =
    kDilation | kCuSeqlens | kStates | kVarlenStates | kSlots | kKeepsPadding | kTree;

// How a thread moves its channels of a slot or of a window.
enum class ColumnAccess {
  kByColumn,   // each column's channels are one vector
  kAsMatrix,   // all the columns of all its channels are one run of memory
  kByElement,  // any strides
};

// A history of up to 7, with the pool and the windows in the type of `x`.
struct FastDraft : MainLaunch {
  static constexpr const char* kName = "fast_draft";
  static constexpr Options kSupports = kDraftOptions | kFused | kInPlace;
  static constexpr const char* kKeyNames = "taps channels fusion";
  using Compiled = InstanceList<
      // vLLM and SGLang, and LFM3 in vLLM
      Instance<k16Bit, 4, 4>, Instance<k16Bit, 8, 2>,
      // vLLM with a float32 cache, and any strides
      Instance<kAnyType, 8, 1>,
      // LFM2, LFM3, and Qwen3-Next with its kin
      Instance<k16Bit, 4, 4, Fusion::kGated>, Instance<k16Bit, 8, 2, Fusion::kGated>,
      Instance<k16Bit, 4, 4, Fusion::kSplit>>;

  FastDivmod blocks_per_sequence;
  ColumnAccess pool_access, window_access;

  static std::optional<FastDraft> plan(const Call&, const Device&, const Tuning&);
};

// Any history and any mix of types.
struct GeneralDraft : MainLaunch {
  static constexpr const char* kName = "general_draft";
  static constexpr Options kSupports = kDraftOptions;
  static constexpr const char* kKeyNames = "";
  using Compiled = InstanceList<Instance<kAnyType>>;

  FastDivmod blocks_per_sequence;

  static std::optional<GeneralDraft> plan(const Call&, const Device&, const Tuning&);
};

}  // namespace causal_conv1d::gpu
