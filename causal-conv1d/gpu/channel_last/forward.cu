// The forward with every option. A thread owns kChannels channels of a tile of a few dozen tokens,
// which a pipeline feeds it in chunks. Reads `x` once and writes `out` once; the history before a
// tile comes from cache.
//
// A whole chunk with no boundary in reach runs unrolled, with the activation chosen once. Any other
// takes a rolled loop.
#include "../common/launch.h"
#include "../common/tap_masks.h"
#include "tile.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View out;
  StencilLayout layout;
  TapMasks masks;
  ThreadTiling tiling;
  StateTarget final_states;
  ChannelLastForward::StateWork state_work;
  FusionArgs fusion;
};

template <typename T, int kTaps, int kChannels, Fusion kFusion>
CONV_DEVICE void save_last_tokens(const Args& args, const Sequence& sequence, int64_t channel) {
  const FusionHooks<kFusion, T, kChannels> hooks(args.fusion, channel);
  Vec<T, kChannels> last[kTaps];
  load_history<true>(last, hooks, args.conv, args.layout, {sequence, channel, sequence.length, 1});
  store_final_state<T, kTaps>(args.conv, args.final_states, sequence.slot, channel,
                              [&](int lag) { return last[lag]; });
}

// A sequence's first tile overwrites the state in place, so no other tile may read it. This grows
// the first tile, and shrinks the next, until the first has every output that needs the state.
CONV_DEVICE void keep_state_in_first_tile(const Conv& conv, const Sequence& sequence,
                                          int64_t& first, int& tokens) {
  const int history = conv.filter.history();
  if (first >= history) return;
  const int readers = sequence.length < history ? static_cast<int>(sequence.length) : history;
  const int end = max(static_cast<int>(first) + tokens, readers);
  if (first > 0) first = readers;
  tokens = end - static_cast<int>(first);
}

// The work of the blocks after the tiles: a thread saves its channels of one sequence.
template <typename T, int kTaps, int kChannels, Fusion kFusion>
CONV_DEVICE void save_final_states(const Args& args) {
  const Conv& conv = args.conv;
  const auto& work = args.state_work;
  const ItemCell cell = cell_in(work.grid, blockIdx.x - work.first_block);
  if (cell.item >= conv.sequences) return;
  const Sequence sequence = sequence_at(conv, cell.item);
  if (work.moves_tokens)
    return save_last_tokens<T, kTaps, kChannels, kFusion>(args, sequence, cell.group * kChannels);
  save_state<kFusion, T>(conv, args.fusion, args.final_states.view, sequence, cell.group);
}

template <typename T, int kTaps, int kChannels, Fusion kFusion = Fusion::kNone>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, channel_last_forward_min_blocks(kFusion))
    channel_last_forward_kernel(const Args args) {
  pdl_wait();
  using Token = Vec<T, kChannels>;
  const Conv& conv = args.conv;
  if (conv.cu_seqlens) pdl_launch_dependents();  // hides the launch of check_offsets
  if (blockIdx.x >= args.state_work.first_block)
    return save_final_states<T, kTaps, kChannels, kFusion>(args);
  const ItemCell cell = cell_in(args.tiling.grid, blockIdx.x);
  const int64_t channel = cell.group * kChannels;
  const FusionHooks<kFusion, T, kChannels> hooks(args.fusion, channel);

  const auto convolve = [&](const Sequence& sequence, int64_t first, int tokens) {
    if (args.state_work.by_tiles) keep_state_in_first_tile(conv, sequence, first, tokens);
    if (tokens == 0 || skips_output(sequence.status, conv.keeps_padding)) return;
    const TileStart start = {sequence, channel, first, conv.filter.dilation};
    TokenCursor out = start.cursor<T>(hooks.own_part(args.out));
    const bool is_live = sequence.status == Status::kLive;
    if (!is_live && kFusion == Fusion::kNone)
      return fill_tokens<T, kChannels>(out, tokens, skipped_output(sequence.status));

    TokenPipeline<T, kChannels, 1, traits_of(kFusion).slices> pipeline({start.cursor<T>(conv.x)},
                                                                       hooks.slice_bytes, tokens);
    // An epilogue may need `x` even in a skipped sequence, so a fused call runs it: padding with no
    // taps, which gives 0, and a bad slot with a bias of NaN.
    const bool is_padding = sequence.status == Status::kPadding;
    TapMaskReader reader(args.masks, is_padding ? 0 : args.layout.taps, sequence.batch, first);
    Stencil<kTaps, kChannels> stencil = {};
    begin_tile<false, true>(stencil, hooks, conv, args.layout, start);
    if (!is_live) {
#pragma unroll
      for (float& bias : stencil.filter.biases) bias = skipped_output(sequence.status);
    }
    if (is_live && args.state_work.by_tiles && first == 0)
      save_last_tokens<T, kTaps, kChannels, kFusion>(args, sequence, channel);
    const auto step = [&](const Token* x, Activation activation, TapMask taps) {
      hooks.step(stencil, x, activation, taps).store(out.take());
    };

    const TapMask taps = unmasked_taps<kTaps>(args.layout);
    for (int left = tokens; left > 0; left -= kChunkTokens) {
      const EightMasks masks = reader.next();
      auto chunk = pipeline.next();
      if (left >= kChunkTokens && masks.bytes == EightMasks::all(taps).bytes) {
        with_silu_or_identity(hooks.compiled(conv.filter.activation), [&](Activation activation) {
#pragma unroll
          for (int i = 0; i < kChunkTokens; ++i) step(chunk[i].of, activation, taps);
        });
      } else {
#pragma unroll 1
        for (int i = 0; i < min(left, kChunkTokens); ++i, chunk.drop_first())
          step(chunk[0].of, hooks.compiled(conv.filter.activation), masks[i]);
      }
    }
  };
  for_each_sequence(args.tiling, conv, cell.item, convolve);
}

}  // namespace

template <>
void launch(const ChannelLastForward& plan, const Call& call, const Workspace& workspace) {
  const Args args = {
      call.conv,           call.out,        {call.conv, plan.channels},
      workspace.tap_masks, plan.tiling,     {call.conv, call.final_states, plan.channels},
      plan.state_work,     FusionArgs(call)};
  launch_instance(plan, args, workspace, CONV_INSTANCES(channel_last_forward_kernel));
}

}  // namespace causal_conv1d::gpu
