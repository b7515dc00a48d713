// Which kernel serves which call, and which launches go around it.
#include "plan.h"

#include <stdexcept>

namespace causal_conv1d::gpu {
namespace {

struct Planner {
  const Call& call;
  const Card& card;
  std::string_view forced;
  Plan& plan;
  const Conv& conv = call.conv;

  // False for a call that is fused or in place, and that no kernel serves.
  bool fill_plan() {
    const Activation activation = conv.filter.activation;
    if (compiled_activation(call.fusion(), activation) != activation) return false;
    if (call.result() && !choose_main_kernel()) {
      if (options_of(call) & (kFused | kInPlace)) return false;
      if (plan.main) return true;  // but its grid is too large, which `make_plan` reports
      throw std::runtime_error(forced.empty() ? "causal_conv1d: no kernel supports this call"
                                              : "the forced kernel '" + std::string(forced) +
                                                    "' is unknown or cannot serve this call");
    }
    add_auxiliary_launches();
    const bool can_save = !plan.save_states || SaveStates::Compiled::has(plan.save_states->keys);
    return !call.is_fused() || (can_save && !plan.state_gradients);
  }

  bool choose_main_kernel() {
    if (call.op == Op::kBackward) {
      if (!plan.copy_dout && needs_dout_copy()) {
        // The fast backward can read a channel-first `dout` where it lies.
        if (consider<ChannelLastFastBackward>(!runs_along_time())) return true;
        plan.copy_dout = CopyDout::plan(call);
        Call copied = call;
        copied.gradients.dout = plan.copy_dout->copy;
        return Planner{copied, card, forced, plan}.choose_main_kernel();
      }
      return choose_among<ChannelLastFastBackward, ChannelLastBackward, ChannelLastWideBackward,
                          ChannelFirstBackward, ChannelFirstWide<true>, TensorCore<true>,
                          Staged<true>, GenericBackward>(card.brief_backward_tokens);
    }
    if (call.op == Op::kDraft) return consider<FastDraft>(true) || consider<GeneralDraft>(true);
    if (call.op == Op::kUpdate) {
      const bool is_decode = conv.length <= max_decode_tokens();
      if (consider<FastDecode>(is_decode) || consider<GeneralDecode>(is_decode)) return true;
    }
    return choose_among<ChannelLastFastForward, ChannelLastForward, ChannelLastWideForward,
                        ChannelFirstForward, ChannelFirstWide<false>, TensorCore<false>,
                        Staged<false>, GenericForward>(card.brief_forward_tokens);
  }

  // The first kernel that is preferred for the call, and that can serve it, wins.
  template <typename Fast, typename ChannelLast, typename ChannelLastWide, typename ChannelFirst,
            typename ChannelFirstWindows, typename Matrices, typename StagedTiles, typename Generic>
  bool choose_among(int brief_tokens) {
    const bool along_time = runs_along_time();
    const bool is_brief = conv.cu_seqlens && conv.length <= brief_tokens * conv.sequences;
    const bool fills_tiles = token_count(conv) >= card.min_staged_tokens * conv.sequences;
    const bool fills_matrices = conv.length * conv.filter.width >= card.min_tensor_core_products;
    return consider<ChannelFirst>(along_time) || consider<Matrices>(along_time && fills_matrices) ||
           consider<ChannelFirstWindows>(along_time) || consider<Fast>(!along_time) ||
           consider<ChannelLast>(!along_time || is_brief) ||
           consider<ChannelLastWide>(!along_time) ||
           consider<StagedTiles>(along_time && fills_tiles) || consider<Generic>(true);
  }

  template <typename Kernel>
  bool consider(bool is_preferred) {
    if (forced.empty() ? !is_preferred : !is_forced(Kernel::kName)) return false;
    if (options_of(call) & ~Kernel::kSupports) return false;
    const std::optional<Kernel> launch = Kernel::plan(call, card);
    if (!launch || !Kernel::Compiled::has(launch->keys)) return false;
    plan.main = *launch;
    return launch->blocks <= card.max_blocks(kThreads);  // A later kernel may need fewer.
  }

  bool is_forced(std::string_view name) const {
    const std::string stem(forced);
    return name == stem || name == stem + "_forward" || name == stem + "_backward";
  }

  // Whether neighbouring threads should own neighbouring tokens, rather than channels.
  bool runs_along_time() const {
    return call.result().time_stride == 1 && conv.length >= card.min_channel_first_tokens;
  }

  // A `dout` in another layout than `x` and `dx` forces element-wise loads, which cost more than a
  // copy. Not so in channel-last float32, where one element is wide enough for cp.async.
  bool needs_dout_copy() const {
    if (call.is_fused() || (!runs_along_time() && conv.x.dtype == DType::kFloat32)) return false;
    const auto is_contiguous = [&](const View& view) {
      return (runs_along_time() ? view.time_stride : view.channel_stride) == 1;
    };
    return std::min(conv.length, conv.channels) >= card.min_copied_dout_extent &&
           is_contiguous(conv.x) && is_contiguous(call.gradients.dx) &&
           !is_contiguous(call.gradients.dout);
  }

  int max_decode_tokens() const {
    if (options_of(call) & kInPlace) return card.max_busy_decode_tokens;  // a forward needs a copy
    const bool has_long_state = conv.states.columns >= conv.length;
    if (call.out.channel_stride != 1)
      return has_long_state ? card.max_long_state_tokens : card.max_decode_tokens;
    const bool is_busy = channels_per_sm(conv, card) >= card.busy_decode_channels;
    return is_busy || has_long_state ? card.max_busy_decode_tokens : card.max_decode_tokens;
  }

  void add_auxiliary_launches() {
    MainLaunch main;
    main.bands = 0;  // with no tokens, the filter's gradient is a sum of nothing
    if (plan.main) std::visit([&](const MainLaunch& launch) { main = launch; }, *plan.main);

    if (conv.cu_seqlens && !main.checks_offsets) add_offset_check();
    if (conv.seq_idx && (call.final_states || call.gradients.dfinal))
      plan.unpadded_lengths = FindUnpaddedLengths::plan(conv);
    if (main.mask_spacing > 0) plan.tap_masks = MakeTapMasks::plan(conv, main.mask_spacing, false);
    if (main.reads_reach_masks) plan.reach_masks = MakeTapMasks::plan(conv, 1, true);
    if (call.op == Op::kBackward && main.bands != 1)
      plan.filter_gradient = ReduceFilterGradient::plan(conv, main.bands, card);
    if (main.handles_states) return;
    if (call.gradients.dinitial || call.gradients.dfinal)
      plan.state_gradients = StateGradients::plan(conv);
    if (call.final_states) plan.save_states = SaveStates::plan(conv, call.fusion());
  }

  // A backward needs no check, as its forward gave NaN. A draft's kernels do their own.
  void add_offset_check() {
    if (call.op == Op::kBackward || call.op == Op::kDraft) return;
    if (call.op == Op::kUpdate && conv.sequences > 0 &&
        (conv.states.values || conv.states.slot_of)) {
      plan.repair_offsets = RepairOffsets::plan(conv);
    } else if (call.out || call.final_states) {
      plan.check_offsets = CheckOffsets::plan(conv);
    }
  }
};

}  // namespace

Plan make_plan(const Call& call, const Card& card, std::string_view forced_kernel) {
  Plan plan;
  // With no tokens, a pool stays as it is.
  const bool changes_pool = call.op == Op::kUpdate || call.op == Op::kDraft;
  if (call.conv.channels == 0 || (changes_pool && !call.out)) return plan;
  if (!Planner{call, card, forced_kernel, plan}.fill_plan()) plan = {};
  plan.for_each_launch([&](const Launch& launch) {
    if (launch.blocks > card.max_blocks(kThreads)) {
      throw std::runtime_error("x is too large: it needs " + std::to_string(launch.blocks) +
                               " blocks, and a grid on this card can have " +
                               std::to_string(card.max_blocks(kThreads)));
    }
  });
  return plan;
}

}  // namespace causal_conv1d::gpu
