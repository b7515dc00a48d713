// The plans for wide filters.
#include "sizing.h"

namespace causal_conv1d::gpu {
namespace {

// The most channels for a thread, or 0 if the kernels can't serve these `views`. They count in 32
// bits, and move states like tokens, with no conversion.
int wide_channels(const Conv& conv, std::initializer_list<View> views) {
  if (conv.filter.width <= kLargeStencil || conv.filter.width > kLargeChunkWindow) return 0;
  if (std::max({token_count(conv), conv.channels, conv.states.columns}) > INT32_MAX / 2) return 0;
  int channels = 2;
  for (const View& view : views) {
    if (view && (view.dtype != conv.x.dtype || !has_32_bit_steps(conv, {view}))) return 0;
    if (view) channels = aligned_channels(conv, {view}, channels);
  }
  return channels;
}

int window_for(const Conv& conv, int channels) {
  return channels > 1 && conv.filter.width <= kSmallChunkWindow ? kSmallChunkWindow
                                                                : kLargeChunkWindow;
}

WideTiling cut(const Conv& conv, int channels, int lead, int tokens) {
  return {FastDivmod(ceil_div(conv.channels, kWideLanes * channels)),
          FastDivmod(ceil_div(conv.length + lead, tokens)), tokens, lead};
}

// An SM holds so few of these blocks that each runs at its own pace, so the time is the waves times
// a tile's. `start_tokens` is what beginning a tile costs.
WideTiling cheapest(const Conv& conv, int channels, int lead, int most_tokens, int start_tokens,
                    int blocks_per_sm, const Card& card) {
  const int64_t blocks_per_band = ceil_div(conv.channels, kWideLanes * channels);
  const int64_t longest = std::min<int64_t>(conv.length + lead + kChunkTokens - 1, most_tokens);
  int best = 0;
  int64_t least_cost = INT64_MAX;
  for (int tokens = kChunkTokens; tokens <= longest; tokens += kChunkTokens) {
    const int64_t tiles = conv.batch_size * ceil_div(conv.length + lead, tokens);
    const int64_t blocks = ceil_div(tiles, kWideBandTiles) * blocks_per_band;
    const int64_t cost = ceil_div(blocks, card.sm_count * blocks_per_sm) * (tokens + start_tokens);
    if (cost < least_cost) best = tokens, least_cost = cost;
  }
  return cut(conv, channels, lead, best);
}

}  // namespace

std::optional<ChannelLastWideForward> ChannelLastWideForward::plan(const Call& call,
                                                                   const Card& card) {
  const Conv& conv = call.conv;
  const int channels =
      wide_channels(conv, {conv.x, call.out, conv.states.values, call.final_states});
  if (channels == 0) return {};

  ChannelLastWideForward launch;
  launch.keys = {conv.x.dtype, conv.filter.width, channels};
  if (!Compiled::has(launch.keys))
    launch.keys = {conv.x.dtype, window_for(conv, channels), channels};
  // The last tile saves the state. In place, that would race with the first tile, which reads it.
  const bool is_whole =
      is_initial_states(conv, call.final_states) && conv.length <= card.max_whole_wide_tokens;
  launch.tiling =
      is_whole
          ? cut(conv, channels, 0, static_cast<int>(conv.length))
          : cheapest(conv, channels, 0,
                     card.wide_forward_windows * (launch.keys[0] / kChunkTokens * kChunkTokens),
                     card.wide_forward_start_tokens, resident_blocks(launch, card), card);
  launch.blocks = launch.tiling.blocks(conv);
  launch.handles_states = conv.states.columns == conv.filter.history() &&
                          (is_whole || !overlaps_initial_states(conv, call.final_states));
  return launch;
}

std::optional<ChannelLastWideBackward> ChannelLastWideBackward::plan(const Call& call,
                                                                     const Card& card) {
  const Conv& conv = call.conv;
  const auto& [dout, dfinal, dx, dweight, dbias, dinitial] = call.gradients;
  const int most = wide_channels(conv, {conv.x, dout, dx, conv.states.values, dfinal, dinitial});
  if (most == 0) return {};
  const Activation activation = conv.filter.activation;
  const auto keys = [&](int channels) {
    return Keys(conv.x.dtype, window_for(conv, channels), channels, activation);
  };
  const int channels = Compiled::has(keys(most)) ? most : 1;
  const int lead = conv.states.values || dinitial
                       ? ceil_div(conv.filter.history(), kChunkTokens) * kChunkTokens
                       : 0;

  ChannelLastWideBackward launch;
  launch.keys = keys(channels);
  launch.tiling = cheapest(conv, channels, lead, card.max_wide_backward_tokens,
                           card.wide_backward_start_tokens, resident_blocks(launch, card), card);
  launch.blocks = launch.tiling.blocks(conv);
  launch.bands = launch.tiling.bands(conv);
  launch.handles_states = true;
  return launch;
}

}  // namespace causal_conv1d::gpu
