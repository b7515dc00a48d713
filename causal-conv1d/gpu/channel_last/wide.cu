// Wide filters. A thread owns kChannels channels of one tile, with a window of it in registers.
#include "wide.h"

namespace causal_conv1d::gpu {
namespace {

struct ForwardArgs {
  WideTiling tiling;
  Conv conv;
  View out;
  View final_states;  // optional
};

// The window holds the inputs, and a pipeline feeds it. Reads `x` once and writes `out` once.
template <typename T, int kTaps, int kChannels>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, wide_forward_min_blocks(kTaps, kChannels))
    channel_last_wide_forward_kernel(const ForwardArgs args) {
  using Token = Vec<T, kChannels>;
  using Channels = Simd<kChannels>;
  const Conv& conv = args.conv;
  const WindowTile tile(args.tiling, conv, kChannels);
  const int history = conv.filter.width - 1;
  // The positions that the window keeps before a chunk: whole chunks that hold the history.
  constexpr int kReach = kTaps / kChunkTokens * kChunkTokens;
  ChunkReader<T, kChannels, true> before(tile, conv.x, conv.states, tile.first - kReach,
                                         tile.first - history, tile.first);
  const auto cursor = [&](const View& view) {
    return TokenCursor::at<T>(view, tile.batch, tile.channel, tile.first, 1);
  };
  int left = tile.end - tile.first;
  pdl_wait();
  pdl_launch_dependents();

  decltype(before.next()) earlier[kReach / kChunkTokens];
#pragma unroll
  for (auto& chunk : earlier) chunk = before.next();
  const int64_t no_slices = 0;
  TokenPipeline<T, kChannels, 1, 1> pipeline({cursor(conv.x)}, no_slices, left);
  const SharedFilter<kTaps, kChannels> filter(conv, tile);
  Window<kReach, kChannels> inputs;
#pragma unroll
  for (const auto& chunk : earlier) inputs.push([&](int i) { return chunk.of[i]; });

  TokenCursor out = cursor(args.out);
#pragma unroll 1
  for (; left > 0; left -= kChunkTokens) {
    const auto chunk = pipeline.next();
    inputs.push([&](int i) { return chunk[i].of[0]; });
    ChunkValues<kChannels> outputs;
    filter.sum(inputs, outputs);
    with_silu_or_identity(conv.filter.activation, [&](Activation activation) {
#pragma unroll
      for (int i = 0; i < kChunkTokens; ++i) {
#pragma unroll
        for (int c = 0; c < kChannels; c += Channels::kFloats)
          Channels::set(outputs[i], c, activate<Math>(activation, Channels::get(outputs[i], c)));
      }
    });
#pragma unroll
    for (int i = 0; i < kChunkTokens; ++i) {
      char* target = out.take();
      if (i < left) Token::round(outputs[i]).store(target);
    }
  }

  // The last tile saves the state. Its window has passed the end by as much as `left` is below 0.
  const View& states = args.final_states;
  if (!states || tile.length == 0 || tile.end < tile.length) return;
  const int first_column = history - left - kReach - kChunkTokens;
  TokenCursor columns = TokenCursor::at<T>(states, tile.batch, tile.channel, first_column, 1);
#pragma unroll
  for (int i = 0; i < kReach + kChunkTokens; ++i) {
    char* target = columns.take();
    if (static_cast<uint32_t>(first_column + i) < history)
      Token::round(inputs.values[i]).store(target);
  }
}

struct BackwardArgs {
  WideTiling tiling;
  Conv conv;
  Gradients gradients;
  FilterGradient filter_gradient;
};

// Stores the gradients of a chunk that the states reach, or that passes the end of its sequence.
template <typename T, int kChannels>
CONV_DEVICE void store_near_ends(const BackwardArgs& args, const WindowTile& tile, int position,
                                 ChunkValues<kChannels>& dinputs, TokenCursor& dx) {
  using Token = Vec<T, kChannels>;
  const View &dfinal = args.gradients.dfinal, &dinitial = args.gradients.dinitial;
  const int history = args.conv.filter.width - 1;
#pragma unroll
  for (int i = 0; i < kChunkTokens; ++i, ++position) {
    char* target = dx.take();
    if (position >= tile.length) continue;
    if (const int column = position - tile.length + history; dfinal && column >= 0) {
      const Token carried = Token::load(dfinal.at<T>(tile.batch, tile.channel, column));
#pragma unroll
      for (int c = 0; c < kChannels; ++c) dinputs[i][c] += carried[c];
    }
    const Token gradient = Token::round(dinputs[i]);
    if (position >= 0) {
      gradient.store(target);
    } else if (dinitial && position >= -history) {
      gradient.store(dinitial.at<T>(tile.batch, tile.channel, history + position));
    }
  }
}

// A thread owns a tile of *inputs*, and keeps their sums for the filter in registers. An input's
// gradient and its terms of the filter's both read the dsums after it, so one window serves both,
// and the halo costs only its dsums. That window runs kTaps positions ahead. With SiLU so does one
// of `x`, for the sums.
//
// A sequence's first tile starts at negative positions if it has a state, which holds inputs too.
template <typename T, int kTaps, int kChannels, Activation kActivation>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, wide_backward_min_blocks(kDTypeOf<T>, kTaps, kChannels,
                                                                      kActivation, kCodeCapability))
    channel_last_wide_backward_kernel(const BackwardArgs args) {
  using Channels = Simd<kChannels>;
  constexpr bool kNeedsSums = kActivation != Activation::kIdentity;
  constexpr int kAhead = kNeedsSums ? kTaps : 0;  // of the window of `x`
  const Conv& conv = args.conv;
  const WindowTile tile(args.tiling, conv, kChannels);
  const int history = conv.filter.width - 1, x_halo = kNeedsSums ? history : 0;
  const int start = tile.first - kTaps - kAhead;  // where filling the windows begins
  ChunkReader<T, kChannels, true> x(tile, conv.x, conv.states, start + kAhead, tile.first - x_halo,
                                    tile.end + x_halo);
  ChunkReader<T, kChannels, false> dout(tile, args.gradients.dout, conv.states, start + kTaps,
                                        tile.first, tile.end + history);
  TokenCursor dx = TokenCursor::at<T>(args.gradients.dx, tile.batch, tile.channel, tile.first, 1);
  pdl_wait();
  pdl_launch_dependents();

  auto next_x = x.next();
  auto next_dout = dout.next();
  const SharedFilter<kTaps, kChannels> filter(conv, tile);
  Window<kAhead, kChannels> inputs;
  Window<kTaps, kChannels> dsums;
  typename Channels::Array dfilter[kTaps + 1] = {};  // the weights by lag, then the bias
#pragma unroll 1
  for (int position = start; position < tile.end; position += kChunkTokens) {
    inputs.push([&](int i) { return next_x.of[i]; });
    dsums.push([&](int i) { return next_dout.of[i]; });
    next_x = x.next(), next_dout = dout.next();
    if constexpr (kNeedsSums) {
      if (position + kTaps < tile.first) continue;
      ChunkValues<kChannels> sums;
      filter.sum(inputs, sums);
#pragma unroll
      for (int i = 0; i < kChunkTokens; ++i)
        backpropagate(kActivation, sums[i], dsums.values[kTaps + i]);
    }
    if (position < tile.first) continue;

    ChunkValues<kChannels> dinputs = {};
    filter.apply([&](int lag) { return &dsums.values[lag]; }, dinputs);

    const auto add_to_filter = [&](auto is_output) {
#pragma unroll
      for (int lag = 0; lag < kTaps && filter.has(lag); ++lag) {
#pragma unroll
        for (int i = 0; i < kChunkTokens; ++i) {
#pragma unroll
          for (int c = 0; c < kChannels; c += Channels::kFloats) {
            if (!is_output(i + lag)) continue;
            Channels::add_product(dfilter[lag], inputs.values[i], dsums.values[i + lag], c);
            if (lag == 0) Channels::add(dfilter[kTaps], dsums.values[i], c);
          }
        }
      }
    };
    if (position >= 0 && position + kChunkTokens + history <= tile.length) {
#pragma unroll
      for (const auto& gradient : dinputs)
        Vec<T, kChannels>::round(gradient).store(dx.take</*kLean=*/true>());
      add_to_filter([](int) { return true; });
    } else {
      store_near_ends<T>(args, tile, position, dinputs, dx);
      // The window has zeros beyond the sequence, and a NaN input must not be multiplied by those.
      add_to_filter([&](int i) { return static_cast<uint32_t>(position + i) < tile.length; });
    }
  }
  args.filter_gradient.reduce_and_store({kWideLaneBits, kThreadBits}, tile.band, tile.channel,
                                        ~TapMask{0} >> (31 - history), dfilter);
}

}  // namespace

template <>
void launch(const ChannelLastWideForward& plan, const Call& call, const Workspace& workspace) {
  const ForwardArgs args = {plan.tiling, call.conv, call.out,
                            plan.handles_states ? call.final_states : View{}};
  launch_instance(plan, args, workspace, CONV_INSTANCES(channel_last_wide_forward_kernel));
}

template <>
void launch(const ChannelLastWideBackward& plan, const Call& call, const Workspace& workspace) {
  const BackwardArgs args = {plan.tiling, call.conv, call.gradients, {call, plan.bands, workspace}};
  launch_instance(plan, args, workspace, CONV_INSTANCES(channel_last_wide_backward_kernel));
}

}  // namespace causal_conv1d::gpu
