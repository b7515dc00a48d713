// The backward with every option. A thread owns kChannels channels of one tile, and keeps its sums
// for the filter in registers. Reads `x` and `dout` once and writes `dx` once.
//
// The window lags: the step at token t completes `dx` at t - kDelay. So a thread steps over a halo
// of kDelay tokens after its tile, and the first steps of a sequence complete `dinitial`.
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
  WindowLayout layout;
  TapMasks masks;
  ThreadTiling tiling;
  FilterGradient filter_gradient;
};

template <typename Access, int kTaps, int kChannels>
CONV_DEVICE void tile_backward(const Args& args, GradientWindow<kTaps, kChannels>& window,
                               const Sequence& sequence, int64_t channel, int64_t first,
                               int tokens) {
  using T = typename Access::T;
  using Token = typename Access::Token;
  constexpr int kDelay = kTaps - 1;
  const Conv& conv = args.conv;
  const TileStart start = {sequence, channel, first, conv.filter.dilation};
  if (sequence.status != Status::kLive)
    return fill_tokens<T, kChannels>(start.cursor<T>(args.dx), tokens, 0.0f);

  const int steps = tokens + kDelay, dilation = conv.filter.dilation;
  const int64_t remaining = sequence.length - first;
  // The sequence may end within the halo.
  const int outputs =
      remaining >= steps * dilation
          ? steps
          : args.tiling.dilation.quotient(static_cast<int>(remaining) + dilation - 1);
  TokenPipeline<Access, 2> pipeline({start.cursor<T>(conv.x), start.cursor<T>(args.dout)}, outputs);
  TapMaskReader reader(args.masks, args.layout.taps, sequence.batch, first);
  begin_tile<Access>(window, conv, args.layout, start);
  window.clear_dinputs();
  TokenCursor dx = start.cursor<T>(args.dx).moved(-kDelay);

  // Stores the gradient of the next input, which is `position` tokens from the start.
  const int history = conv.filter.history();
  const bool fills_dinitial = first == 0 && args.dinitial;
  const auto store_gradient = [&](int position, const float (&gradients)[kChannels]) {
    char* target = dx.take();
    if (position >= 0) {
      Token::round(gradients).store(target);
    } else if (fills_dinitial && position >= -history) {
      Token::round(gradients).store(
          args.dinitial.at<T>(sequence.slot, channel, history + position));
    }
  };

  const TapMask taps = unmasked_taps<kTaps>(args.layout);
  for (int done = 0; done < outputs; done += kChunkTokens) {
    const EightMasks masks = reader.next();
    auto chunk = pipeline.next();
    if (done + kChunkTokens <= outputs && masks.bytes == EightMasks::all(taps).bytes &&
        !(done == 0 && fills_dinitial)) {
      with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
        for (int i = 0; i < kChunkTokens; ++i) {
          window.push(chunk.tokens[i][0]);
          window.step(activation, taps, chunk.tokens[i][1],
                      i < kChunkTokens - kDelay || done + i < tokens);
          const Token rounded = Token::round(window.finished_dinput());
          char* target = dx.take();
          if (i >= kDelay || done > 0) rounded.store(target);
        }
      });
    } else {
#pragma unroll 1
      for (int i = 0; i < min(outputs - done, kChunkTokens); ++i, chunk.drop_first()) {
        window.push(chunk.tokens[0][0]);
        window.step(conv.filter.activation, masks[i], chunk.tokens[0][1], done + i < tokens);
        store_gradient(done + i - kDelay, window.finished_dinput());
      }
    }
  }
  if (outputs == steps) return;

  // The sequence has ended, so the gradients in the window lack only the final state's.
  Token dfinal[kDelay] = {};
#pragma unroll
  for (int age = 0; age < kDelay; ++age) {
    if (args.dfinal && age < history)
      dfinal[age] = Token::load(args.dfinal.at<T>(sequence.slot, channel, history - 1 - age));
  }
#pragma unroll
  for (int age = kDelay - 1; age >= 0; --age) {
#pragma unroll
    for (int c = 0; c < kChannels; ++c) window.dinputs[age][c] += dfinal[age][c];
    if (outputs - 1 - age < tokens) store_gradient(outputs - 1 - age, window.dinputs[age]);
  }
}

template <typename T, int kTaps, int kChannels>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kChannelLastBackwardMinBlocks)
    channel_last_backward_kernel(const Args args) {
  const ItemGrid& grid = args.tiling.grid;
  const ItemCell cell = cell_in(grid, blockIdx.x);
  const int64_t channel = cell.group * kChannels;
  pdl_wait();
  pdl_launch_dependents();

  GradientWindow<kTaps, kChannels> window = {};
  // An empty sequence still hands the final state's gradient to the initial state.
  for_each_sequence<true>(
      args.tiling, args.conv, cell.item, [&](const Sequence& sequence, int64_t first, int tokens) {
        tile_backward<TokenAccess<T, kChannels>>(args, window, sequence, channel, first, tokens);
      });
  // Threads whose indices have the same low `width_bits` share their channels.
  args.filter_gradient.reduce_and_store({grid.width_bits, kThreadBits}, cell.split, channel,
                                        args.layout.taps, window.dfilter);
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
                     {call, plan.splits, workspace}};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return channel_last_backward_kernel<TypeOf<decltype(type)>, keys...>;
  });
}

}  // namespace causal_conv1d::gpu
