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

// An index past the last gives a tile with no steps.
CONV_DEVICE ThreadTile tile_at(const Tiling& tiling, uint32_t index) {
  const FastDivmod& per_sequence = tiling.tiles_per_sequence;
  const uint32_t batch = per_sequence.quotient(index), nth = per_sequence.remainder(index);
  const bool ends_sequence = nth + 1 == per_sequence.value;
  const int tokens = ends_sequence ? tiling.steps : tiling.tokens;
  const int shortfall = tiling.first_shortfall;
  ThreadTile tile = nth == 0
                        ? ThreadTile{batch, 0, tokens - shortfall, tiling.first_steps}
                        : ThreadTile{batch, nth * tiling.tokens - shortfall, tokens, tiling.steps};
  if (index >= tiling.tiles) tile.steps = 0;
  return tile;
}

template <typename T, int kWidth, int kChannels, Varlen kVarlen, bool kTransposedDout,
          Fusion kFusion = Fusion::kNone>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kChannelLastBackwardMinBlocks)
    channel_last_fast_backward_kernel(const Args args) {
  constexpr int kDelay = kWidth - 1;
  constexpr TapMask kAllTaps = (1 << kWidth) - 1;
  using Hooks = FusionHooks<kFusion, T, kChannels>;
  using Slices = typename Hooks::Slices;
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
  // `next` is the tile that the pipeline is fetching. It moves on before the current one ends.
  uint32_t next_index =
      cell.item < tiling.threads ? static_cast<uint32_t>(cell.item) : tiling.tiles;
  uint32_t round_size = tiling.threads;  // the threads that get a tile in `next`'s round
  ThreadTile next = tile_at(tiling, next_index);
  Slices next_history[kDelay];  // newest first
  const auto load_next_history = [&] {
    TokenCursor x = cursor(args.x, next).before();
#pragma unroll
    for (int age = 0; age < kDelay; ++age) {
      const char* source = x.take();
      next_history[age] = next.steps > 0 && age < next.first ? hooks.load(source) : Slices{};
    }
  };
  pdl_wait();
  pdl_launch_dependents();

  Boundaries<kVarlen, kNarrowStencil, kChunkTokens> boundaries(args.varlen);
  // Without cp.async, waiting for a chunk's ids would wait for the pipeline's loads too. So they
  // are loaded a chunk ahead, with its tokens.
  constexpr bool kIdsAhead = !AsyncCopy::kAvailable;
  if (kIdsAhead && next.steps > 0) boundaries.load(next.batch, next.first);
  // A later load would queue behind the pipeline's, so a vectorizable filter is loaded first.
  const bool loads_raw_filter = args.layout.vectorizes && args.filter.weight.dtype == kDTypeOf<T>;
  RawFilter<T, kWidth, kChannels> raw = {};
  if (loads_raw_filter) raw = raw.load(args.filter.weight.data, args.filter.bias.data, channel);
  load_next_history();
  TokenPipeline<T, kChannels, 2, Hooks::kSlices, kTransposedDout> pipeline(
      {cursor(args.x, next), dout_cursor(next)}, hooks.slice_bytes, next.steps);
  FusedGradientStencil<Hooks, kWidth, kChannels> stencil = {};
  if (loads_raw_filter) stencil.filter.unpack(raw);
  if (!loads_raw_filter) stencil.filter.template load<T>(args.filter, args.layout, channel);
  boundaries.template share</*kChecks=*/false>();

  loop_with_silu_or_identity(args.filter.activation, [&](Activation activation) {
    if (hooks.compiled(activation) != activation) return;  // drops this copy of the loop
#pragma unroll 1
    while (next.steps > 0) {
      const ThreadTile tile = next;
      // The stencil still holds the previous tile's gradients. They leave it in the first kDelay
      // steps, which store nothing.
#pragma unroll
      for (int age = kDelay - 1; age >= 0; --age)
        stencil.push(hooks.prologue(next_history[age].of));
      TokenCursor dx = cursor(args.dx, tile).moved(-kDelay);
      const auto store_dx = [&](int age, bool is_own) {
        const Slices finished = stencil.dx(hooks, age);
        char* target = dx.take();
        if (is_own) hooks.store(finished, target);
      };
#pragma unroll 1
      for (int done = 0; done < tile.steps; done += kChunkTokens) {
        if (!kIdsAhead) boundaries.load(tile.batch, tile.first + done);
        if (pipeline.has_fetched_all()) {
          next_index += round_size;
          round_size -= min(round_size, tiling.taper);
          next = tile_at(tiling, cell.item < round_size ? next_index : tiling.tiles);
          load_next_history();
          pipeline.continue_with({cursor(args.x, next), dout_cursor(next)}, next.steps);
        }
        bool is_unmasked = true;
        TokenMasks<kNarrowStencil> masks;
        if constexpr (kIdsAhead) {
          is_unmasked = boundaries.none_in_reach();
          if (!is_unmasked) masks = boundaries.masks();
          const bool is_last_chunk = done + kChunkTokens == tile.steps;
          const uint32_t first = is_last_chunk ? next.first : tile.first + done + kChunkTokens;
          if (!is_last_chunk || next.steps > 0)
            boundaries.load(is_last_chunk ? next.batch : tile.batch, first);
        }
        auto chunk = pipeline.next();
        const int own_left = tile.tokens - done;
        const auto step = [&](const auto& x_and_dout, TapMask taps, int i) {
          stencil.step(hooks, x_and_dout, activation, taps, i < own_left);
          store_dx(kDelay, (i >= kDelay || done > 0) && i - kDelay < own_left);
        };
        if (kIdsAhead ? is_unmasked : boundaries.none_in_reach()) {
#pragma unroll
          for (int i = 0; i < kChunkTokens; ++i) step(chunk.tokens[i], kAllTaps, i);
        } else {
          if (!kIdsAhead) masks = boundaries.masks();
          // This runs so rarely that its instruction cache misses dominate, so it stays rolled. Not
          // on AMD, whose compiler would then copy the whole stencil after every unmasked chunk.
          constexpr int kUnrolled = kBuiltForAmd ? kChunkTokens : 1;
#pragma unroll kUnrolled
          for (int i = 0; i < kChunkTokens; ++i, chunk.drop_first())
            step(chunk.tokens[0], kAllTaps & masks[i], i);
        }
      }
      if (tile.has_halo()) continue;
      // The sequence has ended. No later output reads its last tokens, so their sums are complete.
#pragma unroll
      for (int age = kDelay - 1; age >= 0; --age) store_dx(age, true);
    }
  });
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
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return channel_last_fast_backward_kernel<TypeOf<decltype(type)>, keys...>;
  });
}

}  // namespace causal_conv1d::gpu
