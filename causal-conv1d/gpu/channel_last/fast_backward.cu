// A thread owns kChannels channels of a few short tiles, and keeps their sums for the filter in
// registers. Reads `x` and `dout` once and writes `dx` once. Tiles are so short that the halo which
// two of them share is still in L2. plan.h says how they are cut and dealt.
//
// An input's gradient needs later outputs: the step at token t completes `dx` at t - kDelay. The
// pipeline prefetches across the end of a tile, and no chunk is partial.
#include "../common/filter_gradient.h"
#include "../fusion/hooks.h"
#include "boundaries.h"
#include "pipeline.h"

namespace causal_conv1d::gpu {
namespace {

using Tiling = ChannelLastFastBackward::Tiling;

struct Args {
  Tiling tiling;
  View x, dout, dx;
  Filter filter;
  FilterLayout layout;
  VarlenIndex varlen;
  FilterGradient filter_gradient;
  FusionArgs fusion;
};

// A tile writes `dx` for `tokens` from `first`, and steps over those and its halo.
struct ThreadTile {
  uint32_t batch, first;
  int tokens, steps;

  CONV_DEVICE bool has_halo() const { return tokens < steps; }  // unless it ends its sequence
};

// A thread's tiles, one from each round. After its last come tiles with no steps.
struct TileQueue {
  const Tiling& tiling;
  const uint32_t thread;
  uint32_t next = thread, round_size = tiling.threads;

  CONV_DEVICE ThreadTile pop() {
    const bool exists = thread < round_size && next < tiling.tiles;
    const ThreadTile tile = exists ? tile_at(next) : ThreadTile{};
    next += round_size;
    round_size -= min(round_size, tiling.taper);
    return tile;
  }

  CONV_DEVICE ThreadTile tile_at(uint32_t index) const {
    const FastDivmod& per_sequence = tiling.tiles_per_sequence;
    const uint32_t batch = per_sequence.quotient(index), nth = per_sequence.remainder(index);
    const int tokens = nth + 1 == per_sequence.value ? tiling.steps : tiling.tokens;
    const int shortfall = tiling.first_shortfall;
    return nth == 0 ? ThreadTile{batch, 0, tokens - shortfall, tiling.first_steps}
                    : ThreadTile{batch, nth * tiling.tokens - shortfall, tokens, tiling.steps};
  }
};

// Steps over a chunk that a boundary reaches. That is so rare that its instruction cache misses
// dominate, so the loop stays rolled. Not on AMD, whose compiler would then copy the whole stencil
// after every unmasked chunk.
template <typename Stencil, typename Hooks, typename Tokens, typename Masks, typename After>
CONV_DEVICE void masked_steps(Stencil& stencil, const Hooks& hooks, Tokens& chunk,
                              Activation activation, const Masks masks, int owned, After after) {
  constexpr int kGroup = Hooks::kBackwardGroup, kUnrolled = kBuiltForAmd ? kChunkTokens : 1;
#pragma unroll kUnrolled
  for (int at = 0; at < kChunkTokens; at += kGroup, chunk.drop_first(kGroup)) {
    stencil.template steps<kGroup>(
        hooks, chunk, activation, [&](int i) { return masks[at + i]; }, owned - at,
        [&](int i) { after(at + i); });
  }
}

template <typename T, int kWidth, int kChannels, Varlen kVarlen, bool kTransposedDout,
          Fusion kFusion = Fusion::kNone, bool kLacksBias = false>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, fast_backward_min_blocks(kWidth, kChannels, kFusion,
                                                                      kCodeCapability))
    channel_last_fast_backward_kernel(const Args args) {
  using Hooks = FusionHooks<kFusion, T, kChannels>;
  using Slices = typename Hooks::Slices;
  constexpr int kDelay = kWidth - 1;
  constexpr TapMask kAllTaps = (1 << kWidth) - 1;
  // A chunk of 8-byte tokens fits in the registers only in the plainest code for 9.0.
  constexpr bool kIsLarge = kWidth == 4 && kChannels * sizeof(T) == 8;
  constexpr bool kIsPlainest =
      Hooks::kBackwardGroup == 1 && kVarlen == Varlen::kNone && kCodeCapability == 90;
  constexpr Feed kFeed = kTransposedDout            ? Feed::kLastTransposed
                         : kIsLarge && !kIsPlainest ? Feed::kInPlace
                                                    : Feed::kPlain;
  // Where a warp shares its tokens, its lanes share the loads of `seq_idx` too.
  using ChunkBoundaries =
      std::conditional_t<kVarlen == Varlen::kSeqIdx && traits_of(kFusion).lanes == 32,
                         LaneBoundaries<kWidth, kChunkTokens>,
                         Boundaries<kVarlen, kWidth, kChunkTokens>>;
  // The next chunk's ids load halfway through a chunk, which has then freed registers for them.
  // On AMD a load in the masked branch would stall the unmasked one, so they load before both.
  constexpr bool kLoadsIdsFirst = kBuiltForAmd && kVarlen == Varlen::kSeqIdx;

  const Tiling& tiling = args.tiling;
  const ItemCell cell = cell_in(tiling.grid, blockIdx.x);
  const uint32_t channel = static_cast<uint32_t>(cell.group) * kChannels;
  const Hooks hooks(args.fusion, channel);
  const auto cursor = [&](const View& view, const ThreadTile& tile) {
    return TokenCursor::at<T>(view, tile.batch, channel, tile.first, 1);
  };
  const auto dout_cursor = [&](const ThreadTile& tile) {
    TokenCursor dout = cursor(hooks.own_part(args.dout), tile);
    if (kTransposedDout) dout.step = static_cast<int>(args.dout.channel_stride * sizeof(T));
    return dout;
  };
  // The pipeline fetches `next`, and moves on to it before the current tile ends.
  TileQueue queue = {tiling, static_cast<uint32_t>(cell.item)};
  ThreadTile next = queue.pop();
  Slices next_history[kDelay];  // newest first
  const auto load_next_history = [&] {
    TokenCursor x = cursor(args.x, next).before();
#pragma unroll
    for (int age = 0; age < kDelay; ++age) {
      const char* source = x.take();
      next_history[age] = age < next.first ? hooks.load(source) : Slices{};
    }
  };
  pdl_wait();
  pdl_launch_dependents();

  // A load would queue behind the pipeline's, so these come first.
  ChunkBoundaries boundaries(args.varlen);
  boundaries.load(next.batch, next.first);
  const bool loads_raw_filter = args.layout.vectorizes && args.filter.weight.dtype == kDTypeOf<T>;
  RawFilter<T, kWidth, kChannels> raw = {};
  if (loads_raw_filter) raw = raw.load(args.filter.weight.data, args.filter.bias.data, channel);
  load_next_history();
  TokenPipeline<T, kChannels, 2, Hooks::kSlices, kFeed> pipeline(
      {cursor(args.x, next), dout_cursor(next)}, hooks.slice_bytes, next.steps);
  FusedGradientStencil<Hooks, kWidth, kChannels> stencil = {};
  if (loads_raw_filter) stencil.filter.unpack(raw);
  if (!loads_raw_filter) stencil.filter.template load<T>(args.filter, args.layout, channel);
  stencil.filter.pair_up();
  for (float& bias : stencil.filter.biases) bias = kLacksBias ? 0.0f : bias;
  boundaries.template share</*kChecks=*/false>();

  // The stencil still holds the previous tile's gradients. They leave it in the first kDelay steps,
  // which store nothing.
  const auto run_tile = [&](const ThreadTile tile, Activation activation) {
#pragma unroll
    for (int age = kDelay - 1; age >= 0; --age) stencil.push(hooks.prologue(next_history[age].of));
    TokenCursor dx = cursor(args.dx, tile).moved(-kDelay);
    const auto store_dx = [&](int age, bool is_own) {
      const Slices finished = stencil.dx(hooks, age);
      char* target = dx.take();
      if (is_own) hooks.store(finished, target);
    };
#pragma unroll 1
    for (int done = 0; done < tile.steps; done += kChunkTokens) {
      if (pipeline.has_fetched_all()) {
        next = queue.pop();
        load_next_history();
        pipeline.continue_with({cursor(args.x, next), dout_cursor(next)}, next.steps);
      }
      const int owned = tile.tokens - done;
      // An inner chunk is neither a tile's first nor its last.
      const auto load_next_boundaries = [&](bool is_inner) {
        // The `max` only tells the compiler that a following chunk's history is in the sequence.
        const int following = max(static_cast<int>(tile.first) + done + kChunkTokens, kChunkTokens);
        const bool ends_tile = !is_inner && done + kChunkTokens == tile.steps;
        boundaries.load(ends_tile ? next.batch : tile.batch, ends_tile ? next.first : following);
      };
      std::conditional_t<kLoadsIdsFirst, ChunkBoundaries, ChunkBoundaries&> current = boundaries;
      if (kLoadsIdsFirst) load_next_boundaries(false);
      const auto finish = [&](int i, bool is_inner) {
        store_dx(kDelay, is_inner || ((i >= kDelay || done > 0) && i - kDelay < owned));
        if (!kLoadsIdsFirst && i == kChunkTokens / 2) load_next_boundaries(is_inner);
      };
      pipeline.with_next([&](auto chunk) {
        const auto unmasked = [&](bool is_inner) {
          stencil.template steps<kChunkTokens>(
              hooks, chunk, activation, [&](int) { return kAllTaps; },
              is_inner ? kChunkTokens : owned, [&](int i) { finish(i, is_inner); });
        };
        if (current.none_in_reach()) {
          // On Blackwell each test of ownership is a branch, so it has a copy without them.
          const bool is_inner = kCodeCapability / 10 == 10 && done > 0 && owned > kChunkTokens;
          return is_inner ? unmasked(true) : unmasked(false);
        }
        masked_steps(stencil, hooks, chunk, activation, current.masks(), owned,
                     [&](int i) { finish(i, false); });
      });
    }
    if (tile.has_halo()) return;
    // The sequence has ended. No later output reads its last tokens, so their sums are complete.
#pragma unroll
    for (int age = kDelay - 1; age >= 0; --age) store_dx(age, true);
  };
  loop_with_silu_or_identity(args.filter.activation, [&](Activation activation) CONV_FLATTEN {
    if (hooks.compiled(activation) != activation) return;  // drops this copy of the loop
#pragma unroll 1
    while (next.steps > 0) run_tile(next, activation);
  });
  if (kLacksBias) stencil.dfilter[kWidth] = {};  // so that nothing computes it
  // Threads whose indices have the same low `width_bits` share their channels.
  args.filter_gradient.reduce_and_store<T>({tiling.grid.width_bits, kThreadBits}, cell.band,
                                           channel, kAllTaps, stencil.dfilter);
}

}  // namespace

template <>
void launch(const ChannelLastFastBackward& plan, const Call& call, const Workspace& workspace) {
  const Conv& conv = call.conv;
  const Args args = {
      plan.tiling,     conv.x,           call.gradients.dout, call.gradients.dx,
      conv.filter,     {conv.filter, 1}, VarlenIndex(conv),   {call, plan.bands, workspace},
      FusionArgs(call)};
  launch_instance(plan, args, workspace, CONV_INSTANCES(channel_last_fast_backward_kernel));
}

}  // namespace causal_conv1d::gpu
