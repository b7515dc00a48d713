#include "plan.h"

#include "../occupancy.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int64_t kMaxIndex = 1 << 30;  // the kernels count in 32 bits

int vec_size(const Conv& conv) { return kMaxVecBytes / size_of(conv.x.dtype); }

// The most that any sequence has.
int64_t vecs_per_sequence(const Conv& conv) {
  const int size = vec_size(conv);
  return ceil_div(conv.length + (vectorizes_time(conv.x, size) ? 0 : size - 1), size);
}

// A small input gives each thread fewer than `most` vectors, so that it still fills the card.
int64_t filling_vecs(const Conv& conv, int64_t sequence_vecs, int most, const Card& card) {
  const int64_t threads =
      int64_t{card.sm_count} * card.channel_first_fill_blocks * card.fill_threads;
  const int64_t vecs = conv.batch_size * conv.channels * sequence_vecs;
  return threads ? std::clamp<int64_t>(vecs / threads, 1, most) : most;
}

bool fits_vectors(const Conv& conv, std::initializer_list<View> views) {
  const int size = vec_size(conv);
  if (conv.filter.history() >= kLargeStencil) return false;
  if (is_varlen(conv) && conv.filter.dilation > 1) return false;
  if (conv.batch_size * (conv.length + 2 * size) > kMaxIndex) return false;
  if (conv.batch_size * conv.channels * vecs_per_sequence(conv) > INT32_MAX) return false;
  return std::all_of(views.begin(), views.end(), [&](const View& view) {
    // Each sequence starts at the same place in a vector as that of `x` does.
    const bool lines_up = (view.batch_stride - conv.x.batch_stride) % size == 0 &&
                          (view.channel_stride - conv.x.channel_stride) % size == 0;
    return view.time_stride == 1 && view.batch_stride * (conv.batch_size - 1) <= kMaxIndex &&
           has_aligned_ends(conv, view) && lines_up;
  });
}

Path path_of(const Conv& conv) {
  if (is_varlen(conv)) return Path::kMasked;
  const bool is_fast = conv.filter.width == 4 && conv.filter.dilation == 1 && !conv.states.values;
  return is_fast ? Path::kFast : Path::kUnmasked;
}

ChannelFirstBackward::Tiling backward_tiling(const Conv& conv, int taps, int64_t wave,
                                             const Card& card) {
  const int64_t sequence_vecs = vecs_per_sequence(conv), vecs = conv.batch_size * sequence_vecs;

  // A small input gives each thread fewer vectors, so that it still fills the card.
  const int64_t thread_vecs =
      std::clamp<int64_t>(vecs * conv.channels / kThreads / wave, 1, card.max_band_rounds);
  // Short sequences of neighbouring channels adjoin in memory, so few lanes each stay coalesced.
  const int64_t max_lanes = sequence_vecs < card.short_sequence_vecs ? sequence_vecs : kThreads;
  // A vector's history must lie in its own round or in the coming one.
  const int64_t min_lanes = ceil_div(taps - 1, vec_size(conv));
  const int64_t lanes = std::max(std::min(ceil_div(vecs, thread_vecs), max_lanes), min_lanes);
  const ChannelGrid grid(conv, ceil_log2(lanes, kThreads));

  // The bands fill whole waves of blocks, as nearly as they can.
  const int64_t all_rounds = ceil_div(vecs, 1 << grid.lane_bits), across = grid.blocks(1);
  const int64_t waves = ceil_div(all_rounds * across, card.max_band_rounds * wave);
  const int64_t bands = std::max<int64_t>((waves * wave + across / 2) / across, 1);
  int64_t rounds = ceil_div(all_rounds, bands);
  // One band needs no second launch to add up its sums, and that is worth a few rounds.
  const int launch_rounds =
      conv.x.dtype == DType::kFloat32 ? card.float_second_launch_rounds : card.second_launch_rounds;
  if (all_rounds <= rounds + launch_rounds) rounds = all_rounds;
  return {grid, static_cast<int>(conv.length), FastDivmod(sequence_vecs), static_cast<int>(vecs),
          static_cast<int>(rounds)};
}

bool has_contiguous_tokens(const Call& call) {
  const View& dout = call.gradients.dout;
  return call.conv.x.time_stride == 1 && call.result().time_stride == 1 &&
         (!dout || dout.time_stride == 1);
}

// A forward is limited by memory, which is faster where a warp's store fills whole sectors.
int wide_alignment(const Call& call) { return kMaxVecBytes * (call.op == Op::kBackward ? 1 : 2); }

// The most that any sequence has, from the aligned address before its result.
int64_t wide_vecs(const Call& call) {
  const View& view = call.result();
  const int size = size_of(view.dtype), alignment = wide_alignment(call);
  const int64_t starts = reinterpret_cast<intptr_t>(view.data) | view.batch_stride * size |
                         view.channel_stride * size | alignment;
  return ceil_div(call.conv.length * size + alignment - (starts & -starts), kMaxVecBytes);
}

// Gives each channel `lanes` threads, and tiles of `vecs` vectors.
template <typename Kernel>
std::optional<Kernel> plan_wide(const Call& call, int taps, int lanes, int64_t vecs,
                                int max_band_tiles, const Card& card) {
  const Conv& conv = call.conv;
  const View& states = conv.states.values;
  if (!has_contiguous_tokens(call) || (states && states.dtype != conv.x.dtype) ||
      std::max(token_count(conv), conv.channels) > kMaxIndex)
    return {};
  // The gradients of states are summed one by one, which is most of the work on a short chunk.
  const int history = conv.filter.history();
  if ((call.gradients.dinitial || call.gradients.dfinal) && history > card.max_chunk_history &&
      conv.length < card.chunk_histories * history)
    return {};
  Kernel launch = {};
  launch.alignment = wide_alignment(call);
  launch.grid = ChannelGrid(conv, ceil_log2(lanes, kThreads));
  launch.vecs = static_cast<int>(vecs);
  launch.sequence_tiles = FastDivmod(ceil_div(wide_vecs(call), vecs));
  launch.tiles = static_cast<int>(conv.batch_size * launch.sequence_tiles.value);
  const int64_t filling = launch.grid.blocks(launch.tiles) / card.sm_count / card.wide_fill_blocks;
  launch.bands = ceil_div(int64_t{launch.tiles}, std::clamp<int64_t>(filling, 1, max_band_tiles));
  launch.band_tiles = ceil_div(launch.tiles, static_cast<int>(launch.bands));
  launch.blocks = launch.grid.blocks(launch.bands);
  // A forward's sequence in one tile has staged its initial state before it overwrites that.
  launch.handles_states =
      call.op == Op::kBackward || (launch.sequence_tiles.value == 1 && conv.states.columns <= taps);
  return launch;
}

}  // namespace

std::optional<ChannelFirstForward> ChannelFirstForward::plan(const Call& call, const Card& card) {
  const Conv& conv = call.conv;
  if (!fits_vectors(conv, {conv.x, call.out})) return {};
  const int taps = stencil_for(conv.filter.history() + 1);
  const int64_t pairs = conv.batch_size * conv.channels, vecs = vecs_per_sequence(conv);
  const int64_t thread_vecs = filling_vecs(conv, vecs, max_thread_vecs(taps, path_of(conv)), card);
  const int64_t lanes = std::max(ceil_div(vecs, thread_vecs),
                                 std::min<int64_t>(ceil_div(vecs, 2), card.short_sequence_lanes));
  const bool channels_are_inner = conv.x.channel_stride <= conv.x.batch_stride;

  ChannelFirstForward launch;
  launch.keys = {conv.x.dtype, taps, path_of(conv)};
  launch.tiling = {FastDivmod(lanes), channels_are_inner,
                   FastDivmod(channels_are_inner ? conv.channels : conv.batch_size),
                   static_cast<uint32_t>(pairs * lanes)};
  launch.blocks = ceil_div(pairs * lanes, kThreads);
  launch.mask_spacing = is_varlen(conv) ? 1 : 0;
  return launch;
}

std::optional<ChannelFirstBackward> ChannelFirstBackward::plan(const Call& call, const Card& card) {
  const Conv& conv = call.conv;
  if (!fits_vectors(conv, {conv.x, call.gradients.dout, call.gradients.dx})) return {};
  const int taps = stencil_for(conv.filter.history() + 1);
  const bool is_aligned = path_of(conv) == Path::kFast && conv.length % vec_size(conv) == 0 &&
                          vectorizes_time(conv.x, vec_size(conv));
  ChannelFirstBackward launch;
  launch.keys = {conv.x.dtype, taps, path_of(conv), is_aligned};
  const int64_t wave = int64_t{card.sm_count} * resident_blocks(launch, card);
  const Tiling& tiling = launch.tiling = backward_tiling(conv, taps, wave, card);
  launch.bands = ceil_div(tiling.channel_vecs, tiling.band_rounds << tiling.grid.lane_bits);
  launch.blocks = tiling.grid.blocks(launch.bands);
  launch.mask_spacing = is_varlen(conv) ? 1 : 0;
  return launch;
}

template <bool kBackward>
auto Staged<kBackward>::plan(const Call& call, const Card& card) -> std::optional<Staged> {
  static_assert((kLaneElements - kLaneBatch) * kThreads >= 2 * kMaxHistory + kQuad,
                "a tile must hold a batch beside the longest halo");
  const Conv& conv = call.conv;
  if (!has_contiguous_tokens(call) || conv.filter.width > kLargeStencil) return {};
  // The masks take a thread for each token, and unmasked_taps needs two taps.
  if (conv.seq_idx ? token_count(conv) > INT32_MAX : conv.filter.width == 1) return {};
  Staged launch;
  launch.keys = {conv.x.dtype, stencil_for(conv.filter.width), static_cast<bool>(conv.seq_idx)};
  StagedTiling& tiling = launch.tiling;
  TileScheduler& scheduler = tiling.scheduler;
  for (int lag = 0; lag < kLargeStencil; ++lag)
    tiling.distances[lag] = std::min(lag * conv.filter.dilation, conv.filter.history());

  // A tile begins anywhere in its first quad, and needs the history, in a backward on both sides.
  const int extra = kQuad - 1 + (kBackward ? 2 : 1) * conv.filter.history();
  // As few lanes as leave most of a tile to its own tokens. A block's channels share the masks.
  const int lanes = std::max(ceil_div(extra, kLaneBatch), kLaneGroup);
  tiling.grid = ChannelGrid(conv, ceil_log2(lanes, kThreads));
  const int step = kLaneBatch << tiling.grid.lane_bits;
  const int max_tokens = ((kLaneElements << tiling.grid.lane_bits) - extra) / step * step;
  if (conv.cu_seqlens) {
    tiling.tile_tokens = max_tokens;
    scheduler.gap = step;
  } else {  // equal tiles, none of which spans two sequences
    const int64_t tiles = ceil_div(conv.length, max_tokens);
    tiling.tile_tokens = static_cast<int>(ceil_div(conv.length, tiles * step)) * step;
    scheduler.gap = static_cast<int>(floor_modulo(-conv.length, tiling.tile_tokens));
  }
  const int max_tiles = !kBackward     ? card.staged_forward_tiles
                        : conv.seq_idx ? card.masked_staged_backward_tiles
                                       : card.staged_backward_tiles;
  // A block takes fewer tiles where the grid would otherwise have under `min_blocks`.
  const int min_blocks = card.sm_count * resident_blocks(launch, card) * card.staged_waves;
  const int64_t tiles = tiling.grid.blocks(ceil_div(scheduler.positions(conv), tiling.tile_tokens));
  const int64_t block_tiles =
      std::clamp<int64_t>(tiles / min_blocks, 1, max_tiles * max_tokens / tiling.tile_tokens);
  scheduler.range_size = tiling.tile_tokens * static_cast<int>(block_tiles);

  launch.bands = scheduler.ranges(conv);
  launch.blocks = tiling.grid.blocks(launch.bands);
  launch.mask_spacing = conv.seq_idx ? 1 : 0;
  launch.reads_reach_masks = kBackward && conv.seq_idx;
  return launch;
}

template <bool kBackward>
auto ChannelFirstWide<kBackward>::plan(const Call& call, const Card& card)
    -> std::optional<ChannelFirstWide> {
  const Conv& conv = call.conv;
  const int history = conv.filter.history();
  const int taps = history < kMinVecWindow ? kMinVecWindow : (history / 8 + 1) * 8;
  if (taps > kMaxVecWindow) return {};
  const TapMask mask = FilterLayout(conv.filter, conv.filter.dilation).taps;
  const int64_t vecs = wide_vecs(call);
  const int64_t thread_vecs =
      filling_vecs(conv, vecs, kBackward ? kWideBackwardVecs : kWideForwardVecs, card);
  const int least = vecs > card.short_window_vecs ? 2 * kMinChannelLanes : kMinChannelLanes;
  const int lanes = std::max(1 << ceil_log2(ceil_div(vecs, thread_vecs), kThreads), least);
  // A long sequence has equal tiles, which keep whole groups of lanes busy.
  const int64_t tiles = ceil_div(vecs, thread_vecs * lanes);
  const int64_t tile_vecs = tiles == 1 ? vecs : ceil_div(vecs, tiles * kLaneGroup) * kLaneGroup;
  const int band = kBackward ? card.wide_band_tiles : card.window_forward_tiles;
  auto launch = plan_wide<ChannelFirstWide>(call, taps, lanes, tile_vecs, band, card);
  if (!launch || sure_taps(taps) & ~mask) return {};
  launch->keys = {conv.x.dtype, taps};
  launch->taps = mask;
  return launch;
}

template <bool kBackward>
auto TensorCore<kBackward>::plan(const Call& call, const Card& card) -> std::optional<TensorCore> {
  const Conv& conv = call.conv;
  const Filter& filter = conv.filter;
  // A weight of another type is cut into terms, which would underflow in float16.
  const bool holds_weights =
      conv.x.dtype == DType::kBFloat16 || filter.weight.dtype == conv.x.dtype;
  if (!card.has_tensor_cores() || !holds_weights) return {};
  if (kBackward && filter.activation != Activation::kIdentity) return {};
  const int taps = std::max(1 << ceil_log2(filter.width, kMaxWidth), kMaxVecWindow);
  auto launch =
      plan_wide<TensorCore>(call, taps, kLaneGroup, kMatrixVecs, card.wide_band_tiles, card);
  if (launch) launch->keys = {conv.x.dtype, taps / 16};
  return launch;
}

template struct Staged<false>;
template struct Staged<true>;
template struct ChannelFirstWide<false>;
template struct ChannelFirstWide<true>;
template struct TensorCore<false>;
template struct TensorCore<true>;

}  // namespace causal_conv1d::gpu
