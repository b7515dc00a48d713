// The plans of all but the fast backward, which has fast_backward_plan.cpp.
#include "sizing.h"

namespace causal_conv1d::gpu {
namespace {

// Whether a final state is just the last tokens of `x` and of the initial state, moved as they are.
bool final_state_is_tokens(const Call& call, int channels) {
  const Conv& conv = call.conv;
  const States& states = conv.states;
  return !conv.seq_idx && conv.filter.dilation == 1 && !states.ring_position &&
         states.columns == conv.filter.history() &&
         moves_like_x(conv, call.final_states, channels) &&
         (!states.values || moves_like_x(conv, states.values, channels));
}

// The pools of vLLM and SGLang move as vectors, at the widths of their models.
ColumnAccess slot_access(const Call& call, int channels) {
  const Conv& conv = call.conv;
  const View& pool = conv.states.values;
  const int history = conv.filter.history();
  if (!is_initial_states(conv, call.final_states) || pool.dtype != conv.x.dtype ||
      conv.states.columns != history)
    return ColumnAccess::kByElement;
  const ColumnAccess access = column_access(pool, history, channels);
  const bool is_compiled = access != ColumnAccess::kAsMatrix || history == 2 || history == 3;
  return is_compiled ? access : ColumnAccess::kByElement;
}

bool fits_thread_tiling(const Conv& conv) {
  // A large input's tiles have at least four positions each, which bounds their number.
  const int64_t positions = token_count(conv) + conv.sequences * kChunkTokens;
  return conv.filter.width <= kLargeStencil && positions / 4 <= ThreadTiling::kMaxTiles;
}

// Tiles of at most `tokens`. Where it can, it makes each range part of one sequence or a few whole
// sequences, so that neighbouring tiles take the same branches.
ThreadTiling cut_tiles(const Conv& conv, int channels, int block_width, int tokens) {
  TileScheduler scheduler = {0, kChunkTokens, tokens * conv.filter.dilation};
  if (!conv.cu_seqlens && conv.length + scheduler.gap <= scheduler.range_size) {
    scheduler.range_size -= scheduler.range_size % static_cast<int>(conv.length + scheduler.gap);
  } else if (!conv.cu_seqlens) {
    scheduler.gap = static_cast<int>(floor_modulo(-conv.length, scheduler.range_size));
  }
  return {{conv.channels / channels, block_width}, scheduler, FastDivmod(conv.filter.dilation)};
}

// A small input is cut so as to give each SM a few blocks. For a larger one, a tile takes one chunk
// more than usual where that saves a second wave.
int forward_tile_tokens(const Conv& conv, const ChannelLastForward& launch, const Card& card) {
  const int channels = launch.channels;
  const int usual = channels < channels_in_8_bytes(conv) ? card.narrow_tile_tokens
                    : conv.cu_seqlens                    ? card.varlen_tile_tokens
                                                         : card.forward_tile_tokens;
  const int most = usual + kChunkTokens;
  const auto tokens_for = [&](int blocks_per_sm) {
    const int64_t threads = int64_t{card.sm_count} * blocks_per_sm * kThreads;
    return ceil_div(element_count(conv) / channels, threads * kChunkTokens) * kChunkTokens;
  };
  const int64_t spread = tokens_for(card.small_forward_blocks);
  if (spread <= most) return static_cast<int>(spread);
  return tokens_for(resident_blocks(launch, card)) == most ? most : usual;
}

// Long tiles amortise their setup, their halo and their block's partial sums, but lengthen the tail
// where the last blocks run alone. This tries every length of whole chunks.
ThreadTiling cheapest_backward_tiles(const Call& call, const ChannelLastBackward& launch,
                                     const Card& card) {
  const Conv& conv = call.conv;
  const int taps = launch.keys[0], channels = launch.channels;
  const bool is_narrow = size_of(conv.x.dtype) == 2 && channels < 4;
  const int max_steps = is_narrow ? card.max_narrow_backward_steps : card.max_backward_steps;
  const int block_width = backward_block_width(call, card);
  const int blocks_per_sm = resident_blocks(launch, card);
  ThreadTiling best;
  int64_t least_cost = INT64_MAX;
  for (int steps = kChunkTokens; steps <= max_steps; steps += kChunkTokens) {
    const int tokens = steps - (taps - 1);
    const ThreadTiling tiling = cut_tiles(conv, channels, block_width, tokens);
    const int64_t tiles = tiling.tiles(conv);
    const int64_t cost = grid_time(tiling.grid.blocks(tiles), card, blocks_per_sm) *
                         (tokens + card.tile_start_steps + 2 * taps);
    if (tiles <= ThreadTiling::kMaxTiles && cost < least_cost) best = tiling, least_cost = cost;
  }
  return best;
}

}  // namespace

std::optional<ChannelLastFastForward> ChannelLastFastForward::plan(const Call& call,
                                                                   const Card& card) {
  const Conv& conv = call.conv;
  const Filter& filter = conv.filter;
  if (!fits_fast_kernels(conv) || !has_32_bit_steps(conv, {conv.x, call.out})) return {};
  if (conv.states.slot_of && !conv.cu_seqlens) return {};
  const auto has_fewer = [&](int elements) {
    return element_count(conv) < threads_to_fill(card) * elements;
  };

  const int taps = stencil_for(filter.width);
  const Fusion fusion = call.fusion();
  const bool is_small =
      !call.is_fused() && taps == kSmallStencil && has_fewer(card.long_tile_elements);
  const bool is_float = taps == kSmallStencil && conv.x.dtype == DType::kFloat32;
  const int tokens = is_small ? kShortTileTokens : is_float ? kFloatTileTokens : kTileTokens;
  // Every tile is whole, so a sequence's last overlaps the one before. That work is wasted.
  const int64_t overlap = floor_modulo(-conv.length, tokens);
  const bool wastes = !is_small && 100 * overlap > card.max_overlap_percent * conv.length;
  if (conv.length < tokens || wastes) return {};

  // More channels share the work on a long history or on boundaries. With both, registers run out.
  const bool is_large = taps > kSmallStencil
                            ? !is_varlen(conv)
                            : is_varlen(conv) && !has_fewer(card.large_varlen_elements);
  const int most = std::min(is_large ? card.large_forward_channels : card.fast_forward_channels,
                            channels_in_8_bytes(conv));
  const int channels =
      thread_channels(call, {conv.x, call.out}, channels_that_fill(conv, most, 2, card));

  ChannelLastFastForward launch;
  launch.channels = channels;
  launch.syncs_stores = straddles_sectors(call.out, card);
  // A stateless instance reaches the barrier before its loads arrive, so it can't line up stores.
  const bool is_stateless =
      !(options_of(call) & (kStates | kSlots | kKeepsPadding)) && !launch.syncs_stores;
  const DType weights = filter.weight.dtype;
  const bool is_exact =
      (weights == conv.x.dtype || weights == DType::kFloat32) && FilterLayout(filter, 1).vectorizes;
  const auto try_instance = [&](int width, bool stateless) {
    launch.keys = {conv.x.dtype, width, channels, tokens, varlen_of(conv), stateless, fusion};
    return Compiled::has(launch.keys) &&
           (has_silu(width) || filter.activation == Activation::kIdentity) &&
           ((is_exact && width == filter.width) || !has_exact_filter(width, stateless, fusion));
  };
  if (!(is_stateless && try_instance(filter.width, true)) && !try_instance(filter.width, false) &&
      !try_instance(taps, false))
    return {};

  const int64_t groups = conv.channels / channels, tiles = ceil_div(conv.length, tokens);
  const int64_t threads = conv.batch_size * tiles * groups;
  launch.tiling = {FastDivmod(groups), FastDivmod(tiles), static_cast<uint32_t>(threads - 1),
                   static_cast<uint32_t>(conv.length - tokens)};
  launch.blocks = ceil_div(threads, kThreads);
  // The last tile saves the state. In place, that would race with the first tile, which reads it.
  const bool overlaps = overlaps_initial_states(conv, call.final_states);
  launch.handles_states = final_state_is_tokens(call, channels) && !overlaps;
  if (options_of(call) & (kVarlenStates | kSlots)) {
    const ItemGrid grid(groups, kThreads);
    launch.state_blocks = {static_cast<uint32_t>(grid.blocks(conv.sequences)), grid,
                           slot_access(call, channels)};
    launch.blocks += launch.state_blocks.count;
    launch.handles_states =
        final_state_is_tokens(call, 1) && (!overlaps || is_initial_states(conv, call.final_states));
  }
  launch.checks_offsets = launch.handles_states || !call.final_states;
  return launch;
}

std::optional<ChannelLastForward> ChannelLastForward::plan(const Call& call, const Card& card) {
  const Conv& conv = call.conv;
  if (!fits_thread_tiling(conv) || !has_32_bit_steps(conv, {conv.x, call.out})) return {};
  const int taps = stencil_for(conv.filter.width);
  const int most = std::min(channels_in_8_bytes(conv), card.forward_weights / taps);
  const int channels =
      thread_channels(call, {conv.x, call.out}, channels_that_fill(conv, most, 1, card));

  ChannelLastForward launch;
  launch.keys = {conv.x.dtype, taps, channels, call.fusion()};
  launch.channels = channels;
  launch.tiling = cut_tiles(conv, channels, kThreads, forward_tile_tokens(conv, launch, card));
  launch.blocks = launch.tiling.grid.blocks(launch.tiling.tiles(conv));
  // A tile stops at the ends of a sequence by itself, so only `seq_idx` needs masks.
  launch.mask_spacing = conv.seq_idx ? conv.filter.dilation : 0;

  StateWork& work = launch.state_work;
  work.moves_tokens = final_state_is_tokens(call, 1);
  work.by_tiles = work.moves_tokens && is_initial_states(conv, call.final_states);
  work.first_block = static_cast<uint32_t>(launch.blocks);
  work.grid = ItemGrid(conv.channels / (work.moves_tokens ? channels : 1), kThreads);
  const bool by_blocks = call.final_states && !overlaps_initial_states(conv, call.final_states);
  if (by_blocks) launch.blocks += work.grid.blocks(conv.sequences);
  launch.handles_states = work.by_tiles || by_blocks;
  return launch;
}

std::optional<ChannelLastBackward> ChannelLastBackward::plan(const Call& call, const Card& card) {
  const Conv& conv = call.conv;
  const Gradients& gradients = call.gradients;
  const auto views = {conv.x, gradients.dout, gradients.dx};
  if (!fits_thread_tiling(conv) || !has_32_bit_steps(conv, views)) return {};
  const int taps = stencil_for(conv.filter.width);
  const int most = std::min(channels_in_8_bytes(conv), card.backward_weights / taps);
  int channels = thread_channels(call, views, channels_that_fill(conv, most, 1, card));
  if (call.is_fused() && channels != traits_of(call.fusion()).channels) return {};
  if (call.is_fused() && taps == kLargeStencil) channels = kLargeFusedChannels;

  ChannelLastBackward launch;
  launch.keys = {conv.x.dtype, taps, channels, call.fusion()};
  launch.channels = channels;
  launch.tiling = cheapest_backward_tiles(call, launch, card);
  launch.blocks = launch.tiling.grid.blocks(launch.tiling.tiles(conv));
  launch.bands = launch.tiling.grid.bands(launch.tiling.tiles(conv));
  launch.mask_spacing = conv.seq_idx ? conv.filter.dilation : 0;
  const auto can_move = [&](const View& view) {
    return !view || moves_like_x(conv, view, channels);
  };
  launch.handles_states = !conv.seq_idx && conv.filter.dilation == 1 &&
                          can_move(gradients.dfinal) && can_move(gradients.dinitial);
  return launch;
}

}  // namespace causal_conv1d::gpu
