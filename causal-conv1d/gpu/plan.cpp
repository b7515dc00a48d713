// Which kernel serves which call, and which launches go around it.
#include "plan.h"

#include <stdexcept>
#include <string>

namespace causal_conv1d::gpu {
namespace {

class Planner {
 public:
  Planner(const Call& call, const Device& device, const Tuning& tuning, std::string_view forced,
          Plan& plan)
      : call_(call), device_(device), tuning_(tuning), forced_(forced), plan_(plan) {}

  // False for a call that is fused or in place, and that no kernel serves.
  bool fill_plan() {
    const Activation activation = call_.conv.filter.activation;
    if (compiled_activation(call_.fusion(), activation) != activation) return false;
    if (call_.result() && !choose_main_kernel()) {
      if (options_of(call_) & (kFused | kInPlace)) return false;
      if (plan_.main) return true;  // but its grid is too large, which `make_plan` reports
      throw std::runtime_error(forced_.empty() ? "causal_conv1d: no kernel supports this call"
                                               : "the forced kernel '" + std::string(forced_) +
                                                     "' is unknown or cannot serve this call");
    }
    add_auxiliary_launches();
    return !call_.is_fused() || auxiliary_launches_fuse();
  }

 private:
  bool choose_main_kernel() {
    if (call_.op == Op::kBackward) {
      if (!plan_.copy_dout && needs_dout_copy()) {
        // The fast backward can read a channel-first `dout` where it lies.
        if (consider<ChannelLastFastBackward>(!runs_along_time())) return true;
        plan_.copy_dout = CopyDout::plan(call_);
        Call copied = call_;
        copied.gradients.dout = plan_.copy_dout->copy;
        return Planner(copied, device_, tuning_, forced_, plan_).choose_main_kernel();
      }
      return choose_among<ChannelLastFastBackward, ChannelLastBackward, ChannelLastWideBackward,
                          ChannelFirstBackward, ChannelFirstWide<true>, TensorCore<true>,
                          StagedBackward, GenericBackward>(tuning_.brief_backward_tokens);
    }
    if (call_.op == Op::kDraft) return consider<FastDraft>(true) || consider<GeneralDraft>(true);
    if (call_.op == Op::kUpdate) {
      const bool is_decode = call_.conv.length <= max_decode_tokens();
      if (consider<FastDecode>(is_decode) || consider<GeneralDecode>(is_decode)) return true;
    }
    return choose_among<ChannelLastFastForward, ChannelLastForward, ChannelLastWideForward,
                        ChannelFirstForward, ChannelFirstWide<false>, TensorCore<false>,
                        StagedForward, GenericForward>(tuning_.brief_forward_tokens);
  }

  // The first kernel that is preferred for the call, and that can serve it, wins.
  template <typename Fast, typename ChannelLast, typename ChannelLastWide, typename ChannelFirst,
            typename ChannelFirstWindows, typename Matrices, typename Staged, typename Generic>
  bool choose_among(int brief_tokens) {
    const Conv& conv = call_.conv;
    const bool along_time = runs_along_time();
    const bool is_brief = conv.cu_seqlens && conv.length <= brief_tokens * conv.sequences;
    const bool fills_tiles = token_count(conv) >= tuning_.min_staged_tokens * conv.sequences;
    const bool fills_matrices = conv.length * conv.filter.width >= tuning_.min_tensor_core_products;
    return consider<ChannelFirst>(along_time) || consider<Matrices>(along_time && fills_matrices) ||
           consider<ChannelFirstWindows>(along_time) || consider<Fast>(!along_time) ||
           consider<ChannelLast>(!along_time || is_brief) ||
           consider<ChannelLastWide>(!along_time) || consider<Staged>(along_time && fills_tiles) ||
           consider<Generic>(true);
  }

  template <typename Kernel>
  bool consider(bool is_preferred) {
    if (forced_.empty() ? !is_preferred : !is_forced(Kernel::kName)) return false;
    if (options_of(call_) & ~Kernel::kSupports) return false;
    const std::optional<Kernel> launch = Kernel::plan(call_, device_, tuning_);
    if (!launch || !Kernel::Compiled::has(launch->keys)) return false;
    plan_.main = *launch;
    return launch->blocks <= device_.max_blocks(kThreads);  // A later kernel may need fewer.
  }

  bool is_forced(std::string_view name) const {
    const std::string forced(forced_);
    return name == forced || name == forced + "_forward" || name == forced + "_backward";
  }

  // Whether neighbouring threads should own neighbouring tokens, rather than channels.
  bool runs_along_time() const {
    return call_.result().time_stride == 1 && call_.conv.length >= tuning_.min_channel_first_tokens;
  }

  // A `dout` in another layout than `x` and `dx` forces element-wise loads, which cost more than a
  // copy. Not so in channel-last float32, where one element is wide enough for cp.async.
  bool needs_dout_copy() const {
    const Conv& conv = call_.conv;
    if (call_.is_fused() || (!runs_along_time() && conv.x.dtype == DType::kFloat32)) return false;
    const auto is_contiguous = [&](const View& view) {
      return (runs_along_time() ? view.time_stride : view.channel_stride) == 1;
    };
    return std::min(conv.length, conv.channels) >= tuning_.min_copied_dout_extent &&
           is_contiguous(conv.x) && is_contiguous(call_.gradients.dx) &&
           !is_contiguous(call_.gradients.dout);
  }

  int max_decode_tokens() const {
    const Conv& conv = call_.conv;
    if (options_of(call_) & kInPlace)
      return tuning_.max_busy_decode_tokens;  // a forward needs a copy
    const bool has_long_state = conv.states.columns >= conv.length;
    if (call_.out.channel_stride != 1)
      return has_long_state ? tuning_.max_long_state_tokens : tuning_.max_decode_tokens;
    const bool is_busy =
        conv.batch_size * conv.channels / device_.sm_count >= tuning_.busy_decode_channels;
    return is_busy || has_long_state ? tuning_.max_busy_decode_tokens : tuning_.max_decode_tokens;
  }

  void add_auxiliary_launches() {
    const Conv& conv = call_.conv;
    MainLaunch main;
    main.bands = 0;  // with no tokens, the filter's gradient is a sum of nothing
    if (plan_.main) std::visit([&](const MainLaunch& launch) { main = launch; }, *plan_.main);

    if (conv.cu_seqlens && !main.checks_offsets) add_offset_check();
    if (conv.seq_idx && (call_.final_states || call_.gradients.dfinal))
      plan_.unpadded_lengths = FindUnpaddedLengths::plan(conv);
    if (main.mask_spacing > 0) plan_.tap_masks = MakeTapMasks::plan(conv, main.mask_spacing, false);
    if (main.reads_reach_masks) plan_.reach_masks = MakeTapMasks::plan(conv, 1, true);
    if (call_.op == Op::kBackward && main.bands != 1)
      plan_.filter_gradient = ReduceFilterGradient::plan(conv, main.bands, device_, tuning_);
    if (main.handles_states) return;
    if (call_.gradients.dinitial || call_.gradients.dfinal)
      plan_.state_gradients = StateGradients::plan(conv);
    if (call_.final_states) plan_.save_states = SaveStates::plan(call_);
  }

  // A backward needs no check, as its forward gave NaN. A draft's kernels do their own.
  void add_offset_check() {
    const Conv& conv = call_.conv;
    if (call_.op == Op::kBackward || call_.op == Op::kDraft) return;
    if (call_.op == Op::kUpdate && conv.sequences > 0 &&
        (conv.states.values || conv.states.slot_of)) {
      plan_.repair_offsets = RepairOffsets::plan(conv);
    } else if (call_.out || call_.final_states) {
      plan_.check_offsets = CheckOffsets::plan(conv);
    }
  }

  bool auxiliary_launches_fuse() const {
    return !plan_.state_gradients &&
           (!plan_.save_states || SaveStates::Compiled::has(plan_.save_states->keys));
  }

  const Call& call_;
  const Device& device_;
  const Tuning& tuning_;
  std::string_view forced_;
  Plan& plan_;
};

}  // namespace

Plan make_plan(const Call& call, const Device& device, const Tuning& tuning,
               std::string_view forced_kernel) {
  Plan plan;
  // With no tokens, a pool stays as it is.
  const bool changes_pool = call.op == Op::kUpdate || call.op == Op::kDraft;
  if (call.conv.channels == 0 || (changes_pool && !call.out)) return plan;
  if (!Planner(call, device, tuning, forced_kernel, plan).fill_plan()) plan = {};
  plan.for_each_launch([&](const Launch& launch) {
    if (launch.blocks > device.max_blocks(kThreads)) {
      throw std::runtime_error("x is too large: it needs " + std::to_string(launch.blocks) +
                               " blocks, and a grid on this card can have " +
                               std::to_string(device.max_blocks(kThreads)));
    }
  });
  return plan;
}

}  // namespace causal_conv1d::gpu
