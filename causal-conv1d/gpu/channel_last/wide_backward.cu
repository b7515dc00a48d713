// The backward of a wide filter. A thread owns kChannels channels of a tile of *inputs*, and keeps
// their sums for the filter in registers. An input's gradient and its terms of the filter's both
// read the dsums after it, so one window serves both, and the halo costs only its dsums. That
// window runs kTaps positions ahead. With SiLU so does one of `x`, for the sums.
//
// A sequence's first tile starts at negative positions if it has a state, which holds inputs too.
#include "wide.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  WideTiling tiling;
  Conv conv;
  Gradients gradients;
  FilterGradient filter_gradient;
};

// Stores the gradients of a chunk that the states reach, or that passes the end of its sequence.
template <typename T, int kChannels>
CONV_DEVICE void store_near_ends(const Args& args, const WindowTile& tile, int position,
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

template <typename T, int kTaps, int kChannels, Activation kActivation>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, wide_backward_min_blocks(kDTypeOf<T>, kTaps, kChannels,
                                                                      kActivation, kCodeCapability))
    channel_last_wide_backward_kernel(const Args args) {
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
void launch(const ChannelLastWideBackward& plan, const Call& call, const Workspace& workspace) {
  const Args args = {plan.tiling, call.conv, call.gradients, {call, plan.bands, workspace}};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return channel_last_wide_backward_kernel<decltype(type), keys...>;
  });
}

}  // namespace causal_conv1d::gpu
