// How the fast backward cuts its work into tiles, and deals them to threads.
#include "sizing.h"

namespace causal_conv1d::gpu {
namespace {

using Tiling = ChannelLastFastBackward::Tiling;

bool has_transposed_dout(const Call& call) {
  const View& dout = call.gradients.dout;
  return !call.is_fused() && dout.time_stride == 1 && dout.channel_stride != 1 &&
         has_aligned_ends(call.conv, dout) &&
         dout.channel_stride <= INT32_MAX / size_of(dout.dtype);
}

struct Tiler {
  const Call& call;
  const Card& card;
  const int channels, blocks_per_sm;
  const Conv& conv = call.conv;
  const FusionTraits fusion = traits_of(call.fusion());
  const int token_bytes = channels * size_of(conv.x.dtype), halo = conv.filter.history();

  // Besides the usual tiling, it tries spreading a small input evenly over one wave of blocks, and
  // over so few that each channel has one band and needs no second launch.
  Tiling cheapest() const {
    Tiling best = usual();
    if (best.taper > 0) return best;
    const auto consider = [&](int block_width, int64_t bands) {
      const int64_t threads = std::max<int64_t>(bands, 1) * (kThreads / block_width);
      const int64_t steps = steps_for(std::max<int64_t>(threads / conv.batch_size, 1));
      const int64_t rounds = ceil_div(conv.batch_size * tiles_for(steps), threads);
      if (steps * rounds > card.max_small_thread_steps) return;
      const Tiling tiling = cut(block_width, static_cast<int>(steps), static_cast<int>(rounds));
      if (cost(tiling) < cost(best)) best = tiling;
    };
    const int widest = 1 << best.grid.width_bits;
    const int narrowest = std::max(card.min_backward_block_width, fusion.lanes);
    for (int blocks = 1; blocks <= blocks_per_sm; ++blocks)
      consider(widest, int64_t{card.sm_count} * blocks * widest * channels / conv.channels);
    for (int width = widest; width >= narrowest; width /= 2) consider(width, 1);
    return best;
  }

  // The tiles of `steps` that cover a sequence.
  int64_t tiles_for(int64_t steps) const { return ceil_div(conv.length - halo, steps - halo); }

  // The steps with which `tiles` cover a sequence, or one tile more if they would exceed it.
  int64_t steps_for(int64_t tiles) const {
    const auto in_chunks = [&](int64_t count) {
      return ceil_div(ceil_div(conv.length - halo, count) + halo, kChunkTokens) * kChunkTokens;
    };
    return std::max<int64_t>(in_chunks(in_chunks(tiles) > conv.length ? tiles + 1 : tiles),
                             Tiling::kMinSteps);
  }

  // `steps` is whole chunks, from kMinSteps to the length.
  Tiling cut(int block_width, int steps, int rounds) const {
    Tiling tiling = {};
    tiling.grid = ItemGrid(conv.channels / channels, block_width);
    tiling.steps = steps;
    tiling.tokens = steps - halo;
    tiling.tiles_per_sequence = FastDivmod(tiles_for(steps));
    tiling.first_shortfall = static_cast<int>(floor_modulo(steps - conv.length, tiling.tokens));
    tiling.first_steps =
        std::max(steps - tiling.first_shortfall / kChunkTokens * kChunkTokens, Tiling::kMinSteps);
    tiling.tiles = static_cast<uint32_t>(conv.batch_size * tiling.tiles_per_sequence.value);
    tiling.threads = ceil_div(tiling.tiles, rounds);
    return tiling;
  }

  bool has_bandwidth_for(int elements) const {
    return card.bytes_per_sm_cycle >= elements * size_of(conv.x.dtype);
  }
  bool is_issue_bound() const { return has_bandwidth_for(card.issue_bound_elements); }
  // A norm, or four channels of 7 taps, gives a step more instructions for the same bytes.
  bool is_heavy() const { return fusion.lanes > 1 || (channels == 4 && halo >= kSmallStencil); }
  // Whether instructions are the limit by far.
  bool is_starved() const {
    return is_heavy() ? is_issue_bound() : has_bandwidth_for(card.starved_elements);
  }

  int preferred_steps() const {
    if (has_transposed_dout(call)) return card.transposed_dout_steps;
    if (fusion.slices * token_bytes < 8) return card.narrow_backward_steps;
    if (is_starved()) return halo < kSmallStencil ? card.starved_steps : card.starved_lfm3_steps;
    if (is_heavy()) return card.issue_bound_steps;
    if (is_issue_bound())
      return is_varlen(conv) ? card.issue_bound_varlen_steps : card.issue_bound_steps;
    return conv.x.dtype == DType::kFloat32 && !is_varlen(conv) ? card.float_backward_steps
                                                               : card.backward_steps;
  }

  // A few short tiles for each thread.
  Tiling usual() const {
    const bool stays_whole = conv.length <= std::max(card.max_whole_sequence, preferred_steps());
    const int steps = stays_whole ? static_cast<int>(steps_for(1)) : preferred_steps();
    const int block_width = backward_block_width(call, card);
    // A block that is one tile deep stores every thread's sums, so each needs twice the work. A
    // starved one saves instructions by that.
    const int thread_steps =
        card.backward_thread_steps * (block_width == kThreads || is_starved() ? 2 : 1);
    const int rounds = ceil_div(thread_steps, steps);
    Tiling tiling = cut(block_width, steps, rounds);
    if (rounds > 1) taper(tiling, rounds);
    return tiling;
  }

  // Tapering needs a few waves. An issue-bound card then takes more rounds, for fewer partial sums.
  void taper(Tiling& tiling, int usual_rounds) const {
    const int64_t resident_threads = int64_t{card.sm_count} * blocks_per_sm * kThreads;
    const int64_t group_wave = ceil_div(resident_threads, tiling.grid.groups);
    const int fewest = is_issue_bound() ? usual_rounds : card.min_tapered_rounds;
    const int most =
        is_issue_bound() ? 2 * usual_rounds : std::min(usual_rounds, card.max_tapered_rounds);
    const int64_t rounds =
        std::min<int64_t>(tiling.tiles / (card.min_tapered_waves * group_wave), most);
    if (rounds < fewest) return;
    const int64_t taper = ceil_div(card.tapered_waves * group_wave, rounds);
    tiling.taper = static_cast<uint32_t>(taper);
    // Round r deals `threads - r * taper` tiles.
    tiling.threads =
        static_cast<uint32_t>(ceil_div(tiling.tiles + taper * (rounds * (rounds - 1) / 2), rounds));
  }

  // The estimated time, in halves of a step.
  int64_t cost(const Tiling& tiling) const {
    const int64_t blocks = tiling.grid.blocks(tiling.threads);
    const int64_t turns = blocks <= int64_t{card.sm_count} * blocks_per_sm
                              ? 2 * ceil_div(blocks, card.sm_count) + 1
                              : grid_time(blocks, card, blocks_per_sm);
    const int64_t thread_steps = int64_t{tiling.steps} * ceil_div(tiling.tiles, tiling.threads);
    int64_t cost = turns * (thread_steps + card.block_start_steps);
    if (token_bytes << tiling.grid.width_bits < card.cache_line_bytes)
      cost += cost * card.narrow_block_percent / 100;
    // A step takes its time partly by its channels, and partly by its bytes.
    const int step_time = card.channel_step_bytes * channels + token_bytes;
    const bool needs_second_launch = tiling.grid.bands(tiling.threads) > 1;
    return cost + (needs_second_launch ? card.second_launch_cost / step_time : 0);
  }
};

}  // namespace

std::optional<ChannelLastFastBackward> ChannelLastFastBackward::plan(const Call& call,
                                                                     const Card& card) {
  const Conv& conv = call.conv;
  const View &dout = call.gradients.dout, &dx = call.gradients.dx;
  if (!fits_fast_kernels(conv) || !has_32_bit_steps(conv, {conv.x, dout, dx})) return {};
  if (conv.length < Tiling::kMinSteps) return {};
  const bool is_transposed = has_transposed_dout(call);
  const int64_t small_input = threads_to_fill(card) * card.small_offsets_elements;
  const int most = conv.cu_seqlens && element_count(conv) < small_input
                       ? 2
                       : std::min(channels_in_8_bytes(conv), card.backward_weights / kSmallStencil);
  // Lanes that each read a line of a transposed `dout` gain more by occupancy than by wider loads.
  const int channels = is_transposed ? aligned_channels(conv, {conv.x, dx}, 2)
                                     : thread_channels(call, {conv.x, dout, dx},
                                                       channels_that_fill(conv, most, 2, card));

  ChannelLastFastBackward launch;
  const bool lacks_bias = call.fusion() == Fusion::kSplit && !conv.filter.bias;
  launch.keys = {conv.x.dtype,  conv.filter.width, channels,  varlen_of(conv),
                 is_transposed, call.fusion(),     lacks_bias};
  if (!Compiled::has(launch.keys)) return {};
  // A fusion's lanes share the loads of `seq_idx`, which needs them to have the same tokens.
  if (conv.seq_idx && conv.channels % (traits_of(call.fusion()).lanes * channels) != 0) return {};
  launch.tiling = Tiler{call, card, channels, resident_blocks(launch, card)}.cheapest();
  launch.blocks = launch.tiling.grid.blocks(launch.tiling.threads);
  launch.bands = launch.tiling.grid.bands(launch.tiling.threads);
  return launch;
}

}  // namespace causal_conv1d::gpu
