// Reads `x` and `dout` once and writes `dx` once. A thread takes a few walks, each so short that a
// neighbour finds the rows that they share still in the cache. Its stream runs on from one walk
// into the next, and every chunk is whole.
#include "../auxiliary/filter_gradient.h"
#include "../kernels.h"
#include "fast.h"
#include "fast_tiling.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  FastBackwardTiling plan;
  View x, dout, dx;
  Filter filter;
  FilterLayout layout;
  VarlenIndex batch;
  FilterGradient filter_gradient;
};

template <typename T, int kTaps, int kChannels, Varlen kVarlen>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, 3) channel_last_fast_backward_kernel(const Args args) {
  constexpr int kDelay = kTaps - 1;
  constexpr TapMask kAll = (1 << kTaps) - 1;
  using Access = TokenAccess<T, kChannels>;
  using Token = typename Access::Token;
  const FastBackwardTiling& plan = args.plan;
  const ItemPlace place = plan.grid.place(blockIdx.x);
  const uint32_t channel = static_cast<uint32_t>(place.channel) * kChannels;
  const auto cursor = [&](const View& view, const ThreadTile& walk) {
    return TokenCursor::at<T>(view, walk.row, channel, walk.first, 1);
  };
  uint32_t index = place.item < plan.items ? static_cast<uint32_t>(place.item) : plan.walks;
  uint32_t dealt = plan.items;  // in this round
  ThreadTile next = plan.walk(index);
  Token earlier[kDelay];  // of the next walk, newest first
  const auto load_earlier = [&] {
    TokenCursor x = cursor(args.x, next).before();
#pragma unroll
    for (int age = 0; age < kDelay; ++age) {
      const char* source = x.take();
      earlier[age] = next.steps > 0 && age < next.first ? Access::load(source) : Token{};
    }
  };
  pdl_wait();
  pdl_launch_dependents();

  Boundaries<kVarlen, kChunkTokens> bounds(args.batch);
  load_earlier();
  TokenPipeline<Access, 2> stream({cursor(args.x, next), cursor(args.dout, next)}, next.steps);
  GradientWindow<kTaps, kChannels> window = {};
  window.filter.template load<T>(args.filter, args.layout, channel);
  bounds.share();

  with_activation(args.filter.activation, [&](Activation activation) {
#pragma unroll 1
    while (next.steps > 0) {
      const ThreadTile walk = next;
      // The window still holds the previous walk's sums, but only for rows that aren't stored.
#pragma unroll
      for (int age = kDelay - 1; age >= 0; --age) window.push(earlier[age]);
      TokenCursor dx = cursor(args.dx, walk).moved(-kDelay);
      const auto put = [&](const float (&gradients)[kChannels], bool owns) {
        const Token rounded = Token::round(gradients);
        char* target = dx.take();
        if (owns) rounded.store(target);
      };
#pragma unroll 1
      for (int done = 0; done < walk.steps; done += kChunkTokens) {
        bounds.turn_to(walk.row, walk.first + done);
        if (stream.is_spent()) {
          index += dealt;
          dealt -= min(dealt, plan.taper);
          next = plan.walk(place.item < dealt ? index : plan.walks);
          load_earlier();
          stream.turn_to({cursor(args.x, next), cursor(args.dout, next)}, next.steps);
        }
        const auto chunk = stream.next();
        const int left = walk.rows - done;
        const auto step = [&](const Token(&rows)[2], TapMask mask, int row) {
          window.push(rows[0]);
          window.step(activation, mask, rows[1], row < left);
          put(window.finished_dinput(), (row >= kDelay || done > 0) && row - kDelay < left);
        };
        if (bounds.none_in_reach()) {
#pragma unroll
          for (int row = 0; row < kChunkTokens; ++row) step(chunk.rows[row], kAll, row);
        } else {
          const TokenMasks taps = bounds.taps();
#pragma unroll
          for (int row = 0; row < kChunkTokens; ++row) step(chunk.rows[row], kAll & taps[row], row);
        }
      }
      // No later output adds to the last rows of `x`, so the window has their whole sums.
      if (walk.rows < walk.steps) continue;
#pragma unroll
      for (int age = kDelay - 1; age >= 0; --age) put(window.dinputs[age], true);
    }
  });
  args.filter_gradient.put_shared<T>({plan.grid.bits, kThreadBits}, place.split, channel, kAll,
                                     window.dfilter);
}

template <typename T, int kTaps, int kChannels, Varlen kVarlen>
void launch_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  constexpr auto kKernel = channel_last_fast_backward_kernel<T, kTaps, kChannels, kVarlen>;
  const FastBackwardTiling plan = cheapest_dense_plan(conv, gradients.dx, kChannels,
                                                      resident_blocks<kKernel>(context), context);
  const FilterGradient filter_gradient(conv, gradients, plan.grid.splits(plan.items), context);
  const Args args = {plan,        conv.x,           gradients.dout,    gradients.dx,
                     conv.filter, {conv.filter, 1}, VarlenIndex(conv), filter_gradient};
  launch<kKernel>(plan.grid.blocks(plan.items), args, context);
  filter_gradient.finish(context);
}

}  // namespace

bool suits_dense_backward(const Conv& conv, const Gradients& gradients, const Context& context) {
  if (!is_dense(conv) || conv.states.values || gradients.dfinal || gradients.dinitial) return false;
  if (conv.length < FastBackwardTiling::kFewestSteps) return false;
  const int most = conv.x.dtype == DType::kFloat32 ? kMostBackwardChannels<float, kFewTaps>
                                                   : kMostBackwardChannels<Half, kFewTaps>;
  const int width = conv.filter.width;
  if (backward_channels(conv, gradients, most, context) == most)
    return width == 4 || (width == 3 && !is_varlen(conv));
  // Only the commonest call has kernels for fewer channels. They gain where walks can be stacked.
  return width == 4 && !is_varlen(conv) && widest_backward_block(gradients.dx) < kThreads;
}

void dense_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  with_type(conv.x.dtype, [&](auto type) {
    using T = typename decltype(type)::Type;
    constexpr int kMost = kMostBackwardChannels<T, kFewTaps>;
    if (conv.seq_idx)
      return launch_backward<T, 4, kMost, Varlen::kSeqIdx>(conv, gradients, context);
    if (conv.cu_seqlens)
      return launch_backward<T, 4, kMost, Varlen::kCuSeqlens>(conv, gradients, context);
    if (conv.filter.width == 3)
      return launch_backward<T, 3, kMost, Varlen::kNone>(conv, gradients, context);
    with_at_least<1, 2, kMost>(
        backward_channels(conv, gradients, kMost, context), [&](auto channels) {
          launch_backward<T, 4, channels, Varlen::kNone>(conv, gradients, context);
        });
  });
}

}  // namespace causal_conv1d::gpu
