// How the dense backward cuts its work into walks, and shares them among threads.
#pragma once

#include "fast.h"

namespace causal_conv1d::gpu {

// A walk writes `rows` rows of `dx`, and steps over the outputs that those reach, or a few more.
struct ThreadTile {
  uint32_t row, first;
  int rows, steps;
};

// How many walks of `steps` a row of `x` takes.
inline int64_t walks_to_cover(const Conv& conv, int64_t steps) {
  return ceil_div(conv.length - conv.filter.history(), steps - conv.filter.history());
}

// A row of `x` is cut from its end, so that only its first walk is short. The walks are dealt to
// the items in rounds, and each round leaves out `taper` more of the last items. So the blocks that
// begin last have the least to do, and all end together.
struct FastBackwardTiling {
  // The stream is then never more than one walk ahead.
  static constexpr int kFewestSteps = kMostChunksAhead * kChunkTokens;

  ItemGrid grid;
  int steps, rows;  // of a walk, but the last of a row of `x` writes a row for every step
  FastDivmod tiles_per_sequence;
  int lacking;  // the rows by which the first walk is short
  int first_steps;
  uint32_t walks, items, taper = 0;

  // `steps` is whole chunks, from kFewestSteps to the length.
  FastBackwardTiling(const Conv& conv, int channels, int widest_block, int steps, int walks_each)
      : grid(conv.channels / channels, widest_block),
        steps(steps),
        rows(steps - conv.filter.history()),
        tiles_per_sequence(walks_to_cover(conv, steps)),
        lacking(static_cast<int>(floor_modulo(steps - conv.length, rows))),
        first_steps(std::max<int>(steps - lacking / kChunkTokens * kChunkTokens, kFewestSteps)),
        walks(static_cast<uint32_t>(conv.batch_size * tiles_per_sequence.value)),
        items(ceil_div(walks, walks_each)) {}

  // Deals up to `rounds` walks to an item, and fewer to each of about the last `tapered_items`.
  void taper_off(int rounds, int64_t tapered_items) {
    taper = static_cast<uint32_t>(ceil_div(tapered_items, rounds));
    items = ceil_div(walks + taper * (rounds * (rounds - 1) / 2), rounds);
  }

  // One that is past the last has no steps.
  CONV_DEVICE ThreadTile walk(uint32_t index) const {
    const uint32_t row = tiles_per_sequence.quotient(index),
                   place = tiles_per_sequence.remainder(index);
    const int own = place + 1 == tiles_per_sequence.value ? steps : rows;
    ThreadTile walk = place == 0 ? ThreadTile{row, 0, own - lacking, first_steps}
                                 : ThreadTile{row, place * rows - lacking, own, steps};
    if (index >= walks) walk.steps = 0;
    return walk;
  }
};

// The steps with which `count` walks cover a row of `x`, or more walks where the row is too short.
inline int64_t steps_to_cover(const Conv& conv, int64_t count) {
  const int history = conv.filter.history();
  const auto in_chunks = [&](int64_t walks) {
    return ceil_div(ceil_div(conv.length - history, walks) + history, kChunkTokens) * kChunkTokens;
  };
  const int64_t steps = in_chunks(in_chunks(count) > conv.length ? count + 1 : count);
  return std::max<int64_t>(steps, FastBackwardTiling::kFewestSteps);
}

// A few short walks for each thread. Shorter ones keep the card's accesses closer together, and
// cost more instructions. Narrow rows need more steps to pay for beginning a walk, and a short row
// of `x` is best left whole (H100, H200).
inline FastBackwardTiling usual_dense_plan(const Conv& conv, const View& dx, int channels,
                                           int resident_blocks, const Context& context) {
  constexpr int kLongestWhole = 128, kStepsOfThread = 96, kFewestWaves = 3, kTaperedWaves = 2;
  const bool spares_cycles = has_cycles_to_spare(conv.x.dtype, context);
  int steps = is_varlen(conv) ? 40 : 32;
  if (spares_cycles) steps = conv.x.dtype == DType::kFloat32 && !is_varlen(conv) ? 16 : 24;
  if (channels * size_of(conv.x.dtype) < 8) steps = 48;
  if (conv.length <= kLongestWhole) steps = static_cast<int>(steps_to_cover(conv, 1));
  // Threads that add up no sums among themselves each need more work to pay for storing theirs.
  const int widest = widest_backward_block(dx), work = widest < kThreads ? 1 : 2;
  const int each = ceil_div(work * kStepsOfThread, steps);
  FastBackwardTiling plan(conv, channels, widest, steps, each);

  // A taper needs a few waves. With it, a card that is short of cycles gains by storing fewer sums.
  const int64_t wave = ceil_div(int64_t{resident_blocks} * kThreads, plan.grid.channels);
  const int fewest = spares_cycles ? 2 : each,
            most = spares_cycles ? std::min<int>(each, 4) : 2 * each;
  const int64_t rounds = std::min<int64_t>(plan.walks / (kFewestWaves * wave), most);
  if (each > 1 && rounds >= fewest) plan.taper_off(static_cast<int>(rounds), kTaperedWaves * wave);
  return plan;
}

// Beside the usual plan, it tries spreading a small input evenly over one wave of blocks, or over
// so few that one has each channel's whole sum. Costs are in halves of a step (H100, H200).
inline FastBackwardTiling cheapest_dense_plan(const Conv& conv, const View& dx, int channels,
                                              int resident_blocks, const Context& context) {
  constexpr int kMostStepsOfThread = 144, kStepsToBeginBlock = 12, kSecondLaunch = 1536;
  constexpr int kNarrowestBlock = 8, kCacheLine = 128;
  const int units = sm_count(context), resident_each = resident_blocks / units;
  const auto cost_of = [&](const FastBackwardTiling& plan) {
    const int64_t blocks = plan.grid.blocks(plan.items);
    const int64_t turns = blocks <= resident_blocks ? 2 * ceil_div(blocks, units) + 1
                                                    : time_for(blocks, units, resident_each);
    int64_t cost = turns * (plan.steps * ceil_div(plan.walks, plan.items) + kStepsToBeginBlock);
    if (channels * size_of(conv.x.dtype) << plan.grid.bits < kCacheLine) cost += cost / 4;
    // A step takes its time partly by its channels, and partly by its bytes.
    const int step_time = channels * (4 + size_of(conv.x.dtype));
    return cost + (plan.grid.splits(plan.items) > 1 ? kSecondLaunch / step_time : 0);
  };

  FastBackwardTiling best = usual_dense_plan(conv, dx, channels, resident_blocks, context);
  if (best.taper > 0) return best;
  const auto consider = [&](int block_width, int64_t splits) {
    const int64_t items = std::max<int64_t>(splits, 1) * (kThreads / block_width);
    const int64_t steps = steps_to_cover(conv, std::max<int64_t>(items / conv.batch_size, 1));
    const int64_t each = ceil_div(conv.batch_size * walks_to_cover(conv, steps), items);
    if (steps * each > kMostStepsOfThread) return;
    const FastBackwardTiling plan(conv, channels, block_width, static_cast<int>(steps),
                                  static_cast<int>(each));
    if (cost_of(plan) < cost_of(best)) best = plan;
  };
  const int widest = 1 << best.grid.bits;
  for (int each = 1; each <= resident_each; ++each)
    consider(widest, int64_t{units} * each * widest * channels / conv.channels);
  for (int width = widest; width >= kNarrowestBlock; width /= 2) consider(width, 1);
  return best;
}

}  // namespace causal_conv1d::gpu
