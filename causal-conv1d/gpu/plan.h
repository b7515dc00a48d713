// Decides all that a call launches. The plan is a pure function that makes no call to the GPU's
// runtime, so it can be tested on the host for any card.
#pragma once

#include <string>
#include <string_view>
#include <variant>

#include "auxiliary/plan.h"
#include "channel_first/plan.h"
#include "channel_last/plan.h"
#include "decode/plan.h"
#include "draft/plan.h"
#include "generic/plan.h"

namespace causal_conv1d::gpu {

using MainKernel =
    std::variant<ChannelLastFastForward, ChannelLastFastBackward, ChannelLastForward,
                 ChannelLastBackward, ChannelLastWideForward, ChannelLastWideBackward,
                 ChannelFirstForward, ChannelFirstBackward, ChannelFirstWide<false>,
                 ChannelFirstWide<true>, TensorCore<false>, TensorCore<true>, Staged<false>,
                 Staged<true>, GenericForward, GenericBackward, FastDecode, GeneralDecode,
                 FastDraft, GeneralDraft>;

// The launches, in order. Those that write scratch give its size.
struct Plan {
  std::optional<CopyDout> copy_dout;
  std::optional<RepairOffsets> repair_offsets;
  std::optional<FindUnpaddedLengths> unpadded_lengths;
  std::optional<MakeTapMasks> tap_masks, reach_masks;
  std::optional<MainKernel> main;  // none where `x` is empty
  std::optional<ReduceFilterGradient> filter_gradient;
  std::optional<StateGradients> state_gradients;
  std::optional<SaveStates> save_states;  // late, as it may overwrite the states that others read
  std::optional<CheckOffsets> check_offsets;

  template <typename Visit>
  void for_each_launch(Visit visit) const {
    if (copy_dout) visit(*copy_dout);
    if (repair_offsets) visit(*repair_offsets);
    if (unpadded_lengths) visit(*unpadded_lengths);
    if (tap_masks) visit(*tap_masks);
    if (reach_masks) visit(*reach_masks);
    if (main) std::visit(visit, *main);
    if (filter_gradient) visit(*filter_gradient);
    if (state_gradients) visit(*state_gradients);
    if (save_states) visit(*save_states);
    if (check_offsets) visit(*check_offsets);
  }
};

// `forced_kernel` names the main kernel, with or without its "_forward" or "_backward". It is an
// error if that one cannot serve the call. A call that is fused or in place gets an empty plan if
// no kernel serves it.
Plan make_plan(const Call& call, const Card& card, std::string_view forced_kernel = {});

// `settings` are name=value words: the main kernel, or what to change in the device or its tuning.
Plan make_forced_plan(const Call& call, Device device, const std::string& settings);

// A line for each launch: the kernel, its blocks, the dtype, and its other keys as name=value.
std::string describe(const Plan& plan);

}  // namespace causal_conv1d::gpu
