#include "plan.h"

#include "../occupancy.h"

namespace causal_conv1d::gpu {
namespace {

// The floats of shared memory that a channel needs.
struct ChannelFloats {
  int fixed, per_token, per_lane;
};

// The widest and longest tile that fits in `floats`.
GenericTiling fit_tile(const Conv& conv, int floats, ChannelFloats needs) {
  constexpr int kBanks = 32;
  GenericTiling tiling = {};
  tiling.channel_last = conv.x.channel_stride == 1;
  const int64_t length = ceil_div(token_count(conv), sequences_with_padding(conv));
  // Channel-last wants a wide tile. Channel-first wants one as long as the sequences are.
  int& bits = tiling.channel_bits;
  bits = ceil_log2(tiling.channel_last ? conv.channels : kThreads * kSlide / length,
                   kMaxGenericChannels);
  const auto fixed = [&] { return needs.fixed + needs.per_lane * tiling.lanes(); };
  const auto room = [&] { return ((floats >> bits) - kBanks - fixed()) / needs.per_token; };
  while (bits > 0 && room() < std::max(kSlide * tiling.lanes(), 2 * conv.filter.history())) --bits;

  const int step = kSlide * tiling.lanes();
  tiling.tile_tokens = room() / step * step;
  tiling.pitch = fixed() + needs.per_token * tiling.tile_tokens;
  // Against bank conflicts, a channel starts in the bank after those of the last one's threads.
  const int bank = kSlide * (tiling.channel_last ? kBanks >> bits : tiling.lanes());
  tiling.pitch += (bank - tiling.pitch) & (kBanks - 1);
  tiling.blocks_per_range = FastDivmod(ceil_div(conv.channels, 1 << bits));
  tiling.scheduler.gap = conv.cu_seqlens ? kSlide : 0;
  return tiling;
}

}  // namespace

std::optional<GenericForward> GenericForward::plan(const Call& call, const Card&) {
  const Conv& conv = call.conv;
  const Filter& filter = conv.filter;
  GenericForward launch;
  launch.keys = {conv.x.dtype};
  // The filter, and the inputs with their history.
  GenericTiling& tiling = launch.tiling =
      fit_tile(conv, kGenericForwardFloats,
               {filter.width + 1 + filter.history() + slide_slack(filter), 1, 0});
  tiling.scheduler.range_size = tiling.tile_tokens;
  launch.blocks = tiling.blocks_per_range.value * tiling.scheduler.ranges(conv);
  return launch;
}

std::optional<GenericBackward> GenericBackward::plan(const Call& call, const Card& card) {
  constexpr int kMaxTiles = 1024;  // keeps a range within 32 bits
  const Conv& conv = call.conv;
  const Filter& filter = conv.filter;
  GenericBackward launch;
  launch.keys = {conv.x.dtype};
  // The filter, the inputs with a history on either side, the dsums with one after them, and the
  // lanes' sums for the weights.
  const int fixed =
      filter.width + 1 + 3 * filter.history() + 2 * slide_slack(filter) + filter.width;
  GenericTiling& tiling = launch.tiling =
      fit_tile(conv, kGenericBackwardFloats, {fixed, 2, kSlide});
  TileScheduler& scheduler = tiling.scheduler;
  scheduler.lead = call.gradients.dinitial ? filter.history() : 0;
  scheduler.gap += scheduler.lead;
  const int64_t wave = int64_t{card.sm_count} * resident_blocks(launch, card);
  const int64_t ranges =
      ceil_div(card.generic_backward_waves * wave, tiling.blocks_per_range.value);
  const int64_t tiles = ceil_div(scheduler.positions(conv), ranges * tiling.tile_tokens);
  scheduler.range_size =
      static_cast<int>(std::clamp<int64_t>(tiles, 1, kMaxTiles)) * tiling.tile_tokens;
  launch.bands = scheduler.ranges(conv);
  launch.blocks = tiling.blocks_per_range.value * launch.bands;
  launch.handles_states = true;
  return launch;
}

}  // namespace causal_conv1d::gpu
