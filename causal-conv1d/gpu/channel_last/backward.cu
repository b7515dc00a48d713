// The backward with every option. A thread owns kChannels channels of one tile, and keeps its sums
// for the filter in registers. Reads `x` and `dout` once and writes `dx` once.
//
// An input's gradient needs later outputs: the step at token t completes `dx` at t - kDelay. So a
// thread steps over a halo of kDelay tokens after its tile, and the first steps of a sequence
// complete `dinitial`.
#include "../common/filter_gradient.h"
#include "../common/tap_masks.h"
#include "tile.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View dout;
  View dx;
  View dfinal, dinitial;  // optional
  StencilLayout layout;
  TapMasks masks;
  ThreadTiling tiling;
  FilterGradient filter_gradient;
  FusionArgs fusion;
};

template <Fusion kFusion, typename T, int kTaps, int kChannels>
CONV_DEVICE void tile_backward(
    const Args& args, const FusionHooks<kFusion, T, kChannels>& hooks,
    FusedGradientStencil<FusionHooks<kFusion, T, kChannels>, kTaps, kChannels>& stencil,
    const Sequence& sequence, int64_t channel, int64_t first, int tokens) {
  using Token = Vec<T, kChannels>;
  constexpr int kDelay = kTaps - 1;
  const Conv& conv = args.conv;
  const TileStart start = {sequence, channel, first, conv.filter.dilation};
  // A fusion's `dx` may depend on `dout` even in padding, so there it runs with no taps.
  const bool is_live = sequence.status == Status::kLive;
  if (!is_live && kFusion == Fusion::kNone)
    return fill_tokens<T, kChannels>(start.cursor<T>(args.dx), tokens, 0.0f);

  const int steps = tokens + kDelay, dilation = conv.filter.dilation;
  const int64_t remaining = sequence.length - first;
  // The sequence may end within the halo.
  const int outputs =
      remaining >= steps * dilation
          ? steps
          : args.tiling.dilation.quotient(static_cast<int>(remaining) + dilation - 1);
  TokenPipeline<T, kChannels, 2, traits_of(kFusion).slices> pipeline(
      {start.cursor<T>(conv.x), start.cursor<T>(hooks.own_part(args.dout))}, hooks.slice_bytes,
      outputs);
  TapMaskReader reader(args.masks, is_live ? args.layout.taps : 0, sequence.batch, first);
  begin_tile(stencil, hooks, conv, args.layout, start);
  stencil.clear_dinputs();
  TokenCursor dx = start.cursor<T>(args.dx).moved(-kDelay);

  // Stores the next input's gradient, which is `age` steps back and at `position` in the tile.
  const int history = conv.filter.history();
  const bool fills_dinitial = is_live && first == 0 && args.dinitial;
  const auto store_gradient = [&](int position, int age) {
    char* target = dx.take();
    if (position >= 0) {
      hooks.store(stencil.dx(hooks, age), target);
    } else if (fills_dinitial && position >= -history) {
      Token::round(stencil.dinputs[age])
          .store(args.dinitial.at<T>(sequence.slot, channel, history + position));
    }
  };

  const TapMask taps = unmasked_taps<kTaps>(args.layout);
  for (int done = 0; done < outputs; done += kChunkTokens) {
    const EightMasks masks = reader.next();
    auto chunk = pipeline.next();
    if (done + kChunkTokens <= outputs && masks.bytes == EightMasks::all(taps).bytes &&
        !(done == 0 && fills_dinitial)) {
      with_silu_or_identity(hooks.compiled(conv.filter.activation), [&](Activation activation) {
#pragma unroll
        for (int i = 0; i < kChunkTokens; ++i) {
          stencil.step(hooks, chunk[i], activation, taps,
                       i < kChunkTokens - kDelay || done + i < tokens);
          const auto finished = stencil.dx(hooks, kDelay);
          char* target = dx.take();
          if (i >= kDelay || done > 0) hooks.store(finished, target);
        }
      });
    } else {
#pragma unroll 1
      for (int i = 0; i < min(outputs - done, kChunkTokens); ++i, chunk.drop_first()) {
        stencil.step(hooks, chunk[0], hooks.compiled(conv.filter.activation), masks[i],
                     done + i < tokens);
        store_gradient(done + i - kDelay, kDelay);
      }
    }
  }
  if (outputs == steps) return;

  // The sequence has ended, so the gradients in the stencil lack only the final state's.
  Token dfinal[kDelay] = {};
#pragma unroll
  for (int age = 0; age < kDelay; ++age) {
    if (is_live && args.dfinal && age < history)
      dfinal[age] = Token::load(args.dfinal.at<T>(sequence.slot, channel, history - 1 - age));
  }
#pragma unroll
  for (int age = kDelay - 1; age >= 0; --age) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) stencil.dinputs[age][c] += dfinal[age][c];
    if (outputs - 1 - age < tokens) store_gradient(outputs - 1 - age, age);
  }
}

template <typename T, int kTaps, int kChannels, Fusion kFusion = Fusion::kNone>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kChannelLastBackwardMinBlocks)
    channel_last_backward_kernel(const Args args) {
  const ItemGrid& grid = args.tiling.grid;
  const ItemCell cell = cell_in(grid, blockIdx.x);
  const int64_t channel = cell.group * kChannels;
  const FusionHooks<kFusion, T, kChannels> hooks(args.fusion, channel);
  pdl_wait();
  pdl_launch_dependents();

  FusedGradientStencil<FusionHooks<kFusion, T, kChannels>, kTaps, kChannels> stencil = {};
  // An empty sequence still hands the final state's gradient to the initial state.
  for_each_sequence<true>(args.tiling, args.conv, cell.item,
                          [&](const Sequence& sequence, int64_t first, int tokens) {
                            tile_backward(args, hooks, stencil, sequence, channel, first, tokens);
                          });
  // Threads whose indices have the same low `width_bits` share their channels.
  args.filter_gradient.reduce_and_store({grid.width_bits, kThreadBits}, cell.band, channel,
                                        args.layout.taps, stencil.dfilter);
}

}  // namespace

template <>
void launch(const ChannelLastBackward& plan, const Call& call, const Workspace& workspace) {
  const Gradients& gradients = call.gradients;
  const Args args = {call.conv,
                     gradients.dout,
                     gradients.dx,
                     plan.handles_states ? gradients.dfinal : View{},
                     plan.handles_states ? gradients.dinitial : View{},
                     {call.conv, plan.channels},
                     workspace.tap_masks,
                     plan.tiling,
                     {call, plan.bands, workspace},
                     FusionArgs(call)};
  launch_instance(plan, args, workspace, CONV_INSTANCES(channel_last_backward_kernel));
}

}  // namespace causal_conv1d::gpu
