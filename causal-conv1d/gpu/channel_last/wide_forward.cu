// The forward of a wide filter. A thread owns kChannels channels of one tile, with a window of its
// inputs in registers while a pipeline feeds it. Reads `x` once and writes `out` once.
#include "wide.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  WideTiling tiling;
  Conv conv;
  View out;
  View final_states;  // optional
};

template <typename T, int kTaps, int kChannels>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, wide_forward_min_blocks(kTaps, kChannels))
    channel_last_wide_forward_kernel(const Args args) {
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

}  // namespace

template <>
void launch(const ChannelLastWideForward& plan, const Call& call, const Workspace& workspace) {
  const Args args = {plan.tiling, call.conv, call.out,
                     plan.handles_states ? call.final_states : View{}};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return channel_last_wide_forward_kernel<decltype(type), keys...>;
  });
}

}  // namespace causal_conv1d::gpu
