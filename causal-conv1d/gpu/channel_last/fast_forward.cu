// A thread owns kChannels channels of a tile of kTokens tokens, and loads all of it before it
// computes any. Reads `x` once and writes `out` once; the history before a tile comes from cache.
//
// Every tile is whole, so no token needs a bounds check. A sequence's last tile is moved back to
// end with it, and where it overlaps the one before, both store the same values.
#include "../common/launch.h"
#include "boundaries.h"
#include "tile.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  ChannelLastFastForward::Tiling tiling;
  WindowLayout layout;
  View out;
  Conv conv;
  View final_states;  // optional
  VarlenIndex varlen;
  // Where two warps each write part of a sector, it is faster if they do so at the same time. A
  // barrier after the loads lines them up.
  bool syncs_stores;
};

template <typename T, int kTaps, int kChannels, int kTokens, Varlen kVarlen, bool kSimple>
__global__ void CONV_LAUNCH_BOUNDS(
    kThreads, (kFastForwardMinBlocks<kTaps * kChannels, kVarlen != Varlen::kNone>))
    channel_last_fast_forward_kernel(const Args args) {
  using Access = TokenAccess<T, kChannels>;
  using Token = typename Access::Token;
  const Conv& conv = args.conv;
  const auto& tiling = args.tiling;
  // Threads past the last repeat its work rather than return, since all must reach the barriers.
  const uint32_t index = min(blockIdx.x * kThreads + threadIdx.x, tiling.last_thread);
  const uint32_t tile = tiling.groups.quotient(index);
  const uint32_t channel = tiling.groups.remainder(index) * kChannels;
  const uint32_t batch = tiling.tiles_per_sequence.quotient(tile);
  const uint32_t first =
      min(tiling.tiles_per_sequence.remainder(tile) * kTokens, tiling.last_tile_start);
  // A varlen batch entry counts as one sequence here, and masks keep its parts apart.
  Sequence sequence;
  sequence.batch = sequence.slot = batch;
  sequence.has_state = !kSimple && kVarlen != Varlen::kCuSeqlens && conv.states.values;
  const TileStart start = {sequence, channel, first, 1};
  TokenCursor x = start.cursor<T>(conv.x);
  pdl_wait();

  Boundaries<kVarlen, kTokens> boundaries(args.varlen);
  boundaries.load(batch, first);
  Token inputs[kTokens];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) inputs[i] = Access::load(x.take());
  Window<kTaps, kChannels> window = {};
  begin_tile<Access, kSimple>(window, conv, args.layout, start);
  const bool is_last_tile = first == tiling.last_tile_start;
  if (kVarlen == Varlen::kNone && !kSimple && is_last_tile && args.final_states) {
    store_final_state<T, kTaps>(conv, args.final_states, batch, channel,
                                [&](int lag) { return inputs[kTokens - lag]; });
  }

  boundaries.share();  // a barrier itself, for `cu_seqlens`
  if (kVarlen != Varlen::kCuSeqlens && args.syncs_stores) __syncthreads();

  TokenCursor out = start.cursor<T>(args.out);
  const auto step = [&](Token input, Activation activation, TapMask taps) {
    float outputs[kChannels];
    window.push(input);
    window.output(activation, taps, outputs);
    Token::round(outputs).store(out.take());
  };

  if (!boundaries.none_in_reach()) {
    const TokenMasks masks = boundaries.masks();
#pragma unroll
    for (int i = 0; i < kTokens; ++i)
      step(inputs[i], conv.filter.activation, args.layout.taps & masks[i]);
    return;
  }
  const TapMask taps = kSimple ? ~TapMask{0} : unmasked_taps<kTaps>(args.layout);
  with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
    for (int i = 0; i < kTokens; ++i) step(inputs[i], activation, taps);
  });
}

}  // namespace

template <>
void launch(const ChannelLastFastForward& plan, const Call& call, const Workspace& workspace) {
  const Args args = {plan.tiling,
                     {call.conv, plan.channels},
                     call.out,
                     call.conv,
                     plan.handles_states ? call.final_states : View{},
                     VarlenIndex(call.conv),
                     plan.syncs_stores};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return channel_last_fast_forward_kernel<TypeOf<decltype(type)>, keys...>;
  });
}

}  // namespace causal_conv1d::gpu
