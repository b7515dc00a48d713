// A thread owns kChannels channels of a tile of kTokens tokens, and loads all of it before it
// computes any. Reads `x` once and writes `out` once; the history before a tile comes from cache.
//
// Every tile is whole, so no token needs a bounds check. A sequence's last tile is moved back to
// end with it, and where it overlaps the one before, both store the same values.
//
// With `cu_seqlens` and states, the first blocks are state blocks (varlen_states.h), and the tiles
// skip the outputs that those write. Every block checks all offsets, so all agree on giving NaN.
#include "../common/launch.h"
#include "boundaries.h"
#include "varlen_states.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  ChannelLastFastForward::Tiling tiling;
  StencilLayout layout;
  View out;
  Conv conv;
  StateTarget final_states;
  VarlenIndex varlen;
  // Where two warps each write part of a sector, it is faster if they do so at the same time. A
  // barrier after the loads lines them up.
  bool syncs_stores;
  bool has_pool;  // the final states are a pool, which wrong offsets must not change
  ChannelLastFastForward::StateBlocks state_blocks;
  SequenceFinder finder;
  FusionArgs fusion;
};

// A thread past the `last` can't return, since all must reach the barriers. It repeats the work of
// the last thread, or for a fusion that shuffles, of its own lane among the last kLanes.
template <uint32_t kLanes>
CONV_DEVICE uint32_t clamp_thread(uint32_t thread, uint32_t last) {
  const uint32_t later_lanes = kLanes - 1 - thread % kLanes;
  return thread <= last ? thread : last - min(last, later_lanes);
}

template <typename T, int kTaps, int kChannels, int kTokens, Varlen kVarlen, bool kStateless,
          Fusion kFusion = Fusion::kNone>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, fast_forward_min_blocks(kTaps, kChannels,
                                                                     kVarlen != Varlen::kNone,
                                                                     kVarlen == Varlen::kCuSeqlens,
                                                                     kFusion, kCodeCapability))
    channel_last_fast_forward_kernel(const Args args) {
  using Hooks = FusionHooks<kFusion, T, kChannels>;
  const Conv& conv = args.conv;
  const auto& tiling = args.tiling;
  constexpr bool kServesStates = kVarlen == Varlen::kCuSeqlens && !kStateless;
  constexpr bool kExactFilter =
      ChannelLastFastForward::has_exact_filter(kTaps, kStateless, kFusion);
  constexpr bool kLean = kChannels == 4 && kFusion == Fusion::kNone;  // fits a fifth block
  uint32_t block = blockIdx.x;
  if constexpr (kServesStates) {
    const auto& [count, grid, access] = args.state_blocks;
    if (block < count) {
      const ItemCell cell = cell_in(grid, block);
      const int64_t channel = cell.group * kChannels;
      pdl_wait();
      pdl_launch_dependents();
      return run_state_block<kTaps>(Hooks(args.fusion, channel), conv, args.layout, args.finder,
                                    cell.item, channel, args.out, args.final_states, access,
                                    args.has_pool);
    }
    block -= count;
  }

  const uint32_t index =
      clamp_thread<traits_of(kFusion).lanes>(block * kThreads + threadIdx.x, tiling.last_thread);
  const uint32_t tile = tiling.groups.quotient(index);
  const uint32_t channel = tiling.groups.remainder(index) * kChannels;
  const uint32_t batch = tiling.tiles_per_sequence.quotient(tile);
  const uint32_t first =
      min(tiling.tiles_per_sequence.remainder(tile) * kTokens, tiling.last_tile_start);
  // A varlen batch entry counts as one sequence here, and masks keep its parts apart.
  Sequence sequence;
  sequence.batch = sequence.slot = batch;
  sequence.has_state = !kStateless && kVarlen != Varlen::kCuSeqlens && conv.states.values;
  const TileStart start = {sequence, channel, first, 1};
  const Hooks hooks(args.fusion, channel);
  TokenCursor x = start.cursor<T>(conv.x);
  if constexpr (kServesStates) {  // An engine's short prefill would wait for DRAM a second time.
    const View& weight = conv.filter.weight;
    prefetch(static_cast<const char*>(weight.data) +
             channel * weight.channel_stride * size_of(weight.dtype));
  }
  pdl_wait();
  if (kServesStates) pdl_launch_dependents();  // speeds up an engine's short prefills

  Boundaries<kVarlen, kTaps, kTokens, kServesStates> boundaries(args.varlen);
  boundaries.load(batch, first);
  typename Hooks::Slices inputs[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) inputs[i] = hooks.load(x.take<kLean>());
  Stencil<kTaps, kChannels> stencil = {};
  begin_tile<kExactFilter>(stencil, hooks, conv, args.layout, start);
  const bool is_last_tile = first == tiling.last_tile_start;
  if (kVarlen == Varlen::kNone && !kStateless && is_last_tile && args.final_states.view) {
    store_final_state<T, kTaps, false>(conv, args.final_states, batch, channel, [&](int lag) {
      return hooks.prologue(inputs[kTokens - lag].of);
    });
  }

  const bool is_right = boundaries.template share</*kChecks=*/true>();  // a barrier, for offsets
  if (!kStateless && kVarlen != Varlen::kCuSeqlens && args.syncs_stores) __syncthreads();

  TokenCursor out = start.cursor<T>(hooks.own_part(args.out));
  const Activation activation = ChannelLastFastForward::has_silu(kTaps)
                                    ? hooks.compiled(conv.filter.activation)
                                    : Activation::kIdentity;
  const TapMask all_taps = kExactFilter ? (1 << kTaps) - 1 : args.layout.taps;
  if (!boundaries.none_in_reach() && is_right) {
    const auto masks = boundaries.masks();
    const auto taps_of = [&](int i) { return all_taps & masks[i]; };
    hooks.steps(stencil, inputs, activation, taps_of, [&](int i, const auto& result) {
      char* target = out.take<kLean>();
      // A sequence's first W - 1 outputs need its state, so the state blocks write them. A partial
      // tap mask marks them, and an empty one marks padding.
      const TapMask taps = taps_of(i);
      const bool is_left_out =
          taps == 0 ? conv.keeps_padding : args.state_blocks.count > 0 && taps != all_taps;
      if (!kServesStates || !is_left_out) result.store(target);
    });
    return;
  }
  // A NaN bias gives NaN outputs, where an exit of their own would cost registers.
  for (float& bias : stencil.filter.biases) bias = is_right ? bias : not_a_number();
  const TapMask taps = kExactFilter ? all_taps : unmasked_taps<kTaps>(args.layout);
  with_silu_or_identity(activation, [&](Activation constant) {
    hooks.steps(
        stencil, inputs, constant, [&](int) { return taps; },
        [&](int, const auto& result) { result.store(out.take<kLean>()); });
  });
}

}  // namespace

template <>
void launch(const ChannelLastFastForward& plan, const Call& call, const Workspace& workspace) {
  const Args args = {plan.tiling,
                     {call.conv, plan.channels},
                     call.out,
                     call.conv,
                     {call.conv, plan.handles_states ? call.final_states : View{}, plan.channels},
                     VarlenIndex(call.conv),
                     plan.syncs_stores,
                     call.op == Op::kUpdate,
                     plan.state_blocks,
                     SequenceFinder(call.conv),
                     FusionArgs(call)};
  launch_instance(plan, args, workspace, CONV_INSTANCES(channel_last_fast_forward_kernel));
}

}  // namespace causal_conv1d::gpu
