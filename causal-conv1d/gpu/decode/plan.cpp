#include "plan.h"

namespace causal_conv1d::gpu {
namespace {

// Returns nothing where a tensor has neither the type of `x` nor float32.
std::optional<bool> is_wider_than_x(const Conv& conv, const View& view) {
  if (view.dtype == conv.x.dtype) return false;
  return view.dtype == DType::kFloat32 ? std::optional(true) : std::nullopt;
}

// A barrier pays only where an SM has some work.
bool should_stage_output(const Call& call, int64_t sm_channels, const Card& card) {
  const int64_t tokens = call.conv.length;
  return tokens > 1 && tokens <= kMaxStagedOutputs && has_contiguous_channels(call.out, tokens) &&
         (tokens >= card.staged_output_tokens ||
          sm_channels * tokens >= card.staged_output_fills * card.fill_threads);
}

bool should_write_as_block(const Conv& conv, int64_t sm_channels, const Card& card) {
  constexpr int kMaxOffset = 1 << 27;  // offsets in a block are 32-bit, even those past its end
  constexpr int kMaxChannels = 2 * kThreads;
  const View &pool = conv.states.values, &x = conv.x;
  const int64_t columns = conv.states.columns;
  if (pool.dtype != x.dtype || !has_contiguous_channels(pool, columns)) return false;
  if (std::max(columns * kMaxChannels, x.offset(0, kMaxChannels, conv.length + columns)) >
      kMaxOffset)
    return false;
  const bool is_ring = static_cast<bool>(conv.states.ring_position);
  if (!is_ring && columns >= card.block_write_columns) return true;
  if (sm_channels * columns < card.block_write_fills * card.fill_threads) return false;
  if (!is_ring) return columns * size_of(x.dtype) >= card.block_write_bytes;
  // The block visits every column of a ring, so enough of them must change.
  return conv.length >= card.block_write_ring_tokens &&
         conv.length * card.block_write_ring_ratio >= columns;
}

}  // namespace

std::optional<FastDecode> FastDecode::plan(const Call& call, const Card& card) {
  const Conv& conv = call.conv;
  const States& states = conv.states;
  const auto float_filter = is_wider_than_x(conv, conv.filter.weight);
  const auto float_pool = is_wider_than_x(conv, states.values);
  if (!states.values || states.columns > conv.filter.width || !float_filter || !float_pool)
    return {};
  const int columns = static_cast<int>(states.columns);
  const Pool pool = states.values.channel_stride == 1 ? Pool::kChannelLast : Pool::kChannelFirst;
  const Fusion fusion = call.fusion();
  const int channels = fast_decode_channels(pool, columns, size_of(states.values.dtype), fusion);
  const bool vectorizes_pool = pool == Pool::kChannelLast
                                   ? vectorizes_channels(states.values, channels)
                                   : vectorizes_matrix(states.values, columns, channels);
  if (conv.channels % channels != 0 || std::max(conv.channels, conv.length) > INT32_MAX ||
      !FilterLayout(conv.filter, 1).vectorizes || !vectorizes_pool ||
      !vectorizes_channels(conv.x, channels) || !vectorizes_channels(call.out, channels) ||
      !fits_parts(call, channels))
    return {};

  FastDecode launch;
  const int float32 = *float_filter * kFloat32Filter | *float_pool * kFloat32Pool;
  const auto keys = [&](bool one_token, bool one_channel = false) {
    return Keys(conv.x.dtype, conv.filter.width, columns, pool, float32, one_token, fusion,
                one_channel);
  };
  const bool one_token = conv.length == 1 && !states.ring_position && Compiled::has(keys(true));
  const bool is_small = channels_per_sm(conv, card) < card.fast_decode_fills * card.fill_threads;
  const bool one_channel = is_small && Compiled::has(keys(one_token, true));
  launch.keys = keys(one_token, one_channel);
  launch.set_grid(conv, one_channel ? 1 : channels);
  return launch;
}

std::optional<GeneralDecode> GeneralDecode::plan(const Call& call, const Card& card) {
  constexpr int64_t kMaxIndex = 1 << 30;  // the kernel counts in 32 bits
  const Conv& conv = call.conv;
  const View& pool = conv.states.values;
  const auto float_pool = is_wider_than_x(conv, pool);
  if (!pool || !float_pool || conv.filter.history() >= kLargeStencil ||
      std::max({conv.channels, conv.length, conv.states.columns, pool.time_stride}) >= kMaxIndex)
    return {};

  // Most of a thread's instructions compute addresses, so on a full card two channels share them.
  const int taps = stencil_for(conv.filter.history() + 1);
  const int64_t sm_channels = channels_per_sm(conv, card);
  const bool stages_output = should_stage_output(call, sm_channels, card);
  const bool can_pair = (!stages_output || can_stage_output(2 * size_of(conv.x.dtype))) &&
                        taps == kSmallStencil && !*float_pool && conv.channels % 2 == 0 &&
                        conv.filter.weight.dtype == conv.x.dtype &&
                        FilterLayout(conv.filter, conv.filter.dilation).vectorizes;
  const bool takes_pairs = can_pair && sm_channels >= card.general_decode_fills * card.fill_threads;
  const int channels = takes_pairs ? 2 : 1;

  GeneralDecode launch;
  launch.keys = {conv.x.dtype, taps, channels, *float_pool};
  launch.set_grid(conv, channels);
  launch.stages_output = stages_output;
  // The block would read `x` again after the outputs are written, so not in place.
  launch.block_writes_state =
      !(options_of(call) & kInPlace) && should_write_as_block(conv, sm_channels, card);
  return launch;
}

}  // namespace causal_conv1d::gpu
