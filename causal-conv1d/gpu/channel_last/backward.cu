// Reads `x` and `dout` once and writes `dx` once. A walk runs kTaps - 1 rows past its end, since
// their outputs depend on its last inputs. channel_last.h says which thread owns what.
#include "../auxiliary/filter_gradient.h"
#include "../kernels.h"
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
  ThreadTiling grid;
  FilterGradient filter_gradient;
};

template <typename Access, int kTaps, int kChannels>
CONV_DEVICE void tile_backward(const Args& args, GradientWindow<kTaps, kChannels>& window,
                               const Sequence& sequence, int64_t channel, int64_t first, int rows) {
  using T = typename Access::T;
  using Token = typename Access::Token;
  constexpr int kDelay = kTaps - 1;
  const Conv& conv = args.conv;
  const TileStart start = {sequence, channel, first, conv.filter.dilation};
  if (sequence.status != Status::kLive)
    return fill_tokens<T, kChannels>(start.cursor<T>(args.dx), rows, 0.0f);

  const int steps = rows + kDelay, dilation = conv.filter.dilation;
  const int64_t remaining = sequence.length - first;
  const int outputs = remaining >= steps * dilation
                          ? steps
                          : args.grid.dilation.quotient(static_cast<int>(remaining) + dilation - 1);
  TokenPipeline<Access, 2> stream({start.cursor<T>(conv.x), start.cursor<T>(args.dout)}, outputs);
  TapMaskReader reader(args.masks, args.layout.taps, sequence.batch, first);
  begin_tile<Access>(window, conv, args.layout, start);
  window.clear_dinputs();
  TokenCursor dx = start.cursor<T>(args.dx).moved(-kDelay);

  // Stores the gradient of the next input, which is `position` rows from the start.
  const int history = conv.filter.history();
  const bool fills_dinitial = first == 0 && args.dinitial;
  const auto put = [&](int position, const float (&gradients)[kChannels]) {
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
    auto chunk = stream.next();
    if (done + kChunkTokens <= outputs && masks.bytes == EightMasks::all(taps).bytes &&
        !(done == 0 && fills_dinitial)) {
      with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
        for (int row = 0; row < kChunkTokens; ++row) {
          window.push(chunk.rows[row][0]);
          window.step(activation, taps, chunk.rows[row][1],
                      row < kChunkTokens - kDelay || done + row < rows);
          const Token rounded = Token::round(window.finished_dinput());
          char* target = dx.take();
          if (row >= kDelay || done > 0) rounded.store(target);
        }
      });
    } else {
#pragma unroll 1
      for (int row = 0; row < min(outputs - done, kChunkTokens); ++row, chunk.drop_first()) {
        window.push(chunk.rows[0][0]);
        window.step(conv.filter.activation, masks[row], chunk.rows[0][1], done + row < rows);
        put(done + row - kDelay, window.finished_dinput());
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
    if (outputs - 1 - age < rows) put(outputs - 1 - age, window.dinputs[age]);
  }
}

template <typename T, int kTaps, int kChannels>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, 3) channel_last_backward_kernel(const Args args) {
  const ThreadTiling& grid = args.grid;
  const ItemPlace place = grid.place(blockIdx.x);
  const int64_t channel = place.channel * kChannels;
  pdl_wait();
  pdl_launch_dependents();

  GradientWindow<kTaps, kChannels> window = {};
  // An empty sequence still hands the final state's gradient to the initial state.
  grid.walk<true>(args.conv, place.item, [&](const Sequence& sequence, int64_t first, int rows) {
    tile_backward<TokenAccess<T, kChannels>>(args, window, sequence, channel, first, rows);
  });
  args.filter_gradient.put_shared({grid.bits, kThreadBits}, place.split, channel, args.layout.taps,
                                  window.dfilter);
}

// A walk pays for its beginning and a few extra rows, and a block for its partial sums. But the
// longer they are, the longer the card idles behind the last. Takes the length that costs least,
// among those whose steps are whole chunks. The figures were measured on an H100 and an H200.
ThreadTiling cheapest_grid(const Conv& conv, const View& dx, int taps, int channels,
                           int resident_blocks, const Context& context) {
  const int units = sm_count(context);
  const bool is_narrow = size_of(conv.x.dtype) == 2 && channels < 4;
  ThreadTiling grid(conv, conv.channels / channels, widest_backward_block(dx)), best = grid;
  int64_t least_cost = INT64_MAX;
  for (int steps = kChunkTokens; steps <= (is_narrow ? 256 : 128); steps += kChunkTokens) {
    const int rows = steps - (taps - 1);
    grid.cut(conv, rows);
    const int64_t cost = time_for(grid.blocks(grid.walks(conv)), units, resident_blocks / units) *
                         (rows + 8 + 2 * taps);
    if (grid.walks(conv) <= ThreadTiling::kMostWalks && cost < least_cost)
      best = grid, least_cost = cost;
  }
  return best;
}

// Whether the walks can do the work of state_gradients.
bool walks_serve_states(const Conv& conv, const Gradients& gradients, int channels) {
  const auto suits = [&](const View& view) { return !view || moves_like_x(conv, view, channels); };
  return !conv.seq_idx && conv.filter.dilation == 1 && suits(gradients.dfinal) &&
         suits(gradients.dinitial);
}

template <typename T, int kTaps, int kChannels>
void launch_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  constexpr auto kKernel = channel_last_backward_kernel<T, kTaps, kChannels>;
  const ThreadTiling grid = cheapest_grid(conv, gradients.dx, kTaps, kChannels,
                                          resident_blocks<kKernel>(context), context);
  const FilterGradient filter_gradient(conv, gradients, grid.splits(grid.walks(conv)), context);
  const bool serves_states = walks_serve_states(conv, gradients, kChannels);
  const Args args = {conv,
                     gradients.dout,
                     gradients.dx,
                     serves_states ? gradients.dfinal : View{},
                     serves_states ? gradients.dinitial : View{},
                     {conv, kChannels},
                     walk_masks(conv, context),
                     grid,
                     filter_gradient};
  launch<kKernel>(grid.blocks(grid.walks(conv)), args, context);
  filter_gradient.finish(context);
  if (!serves_states) state_gradients(conv, gradients, context);
}

}  // namespace

void channel_last_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  with_window(conv, [&](auto type, auto taps) {
    using T = typename decltype(type)::Type;
    constexpr int kMost = kMostBackwardChannels<T, taps>;
    with_at_least<1, std::min<int>(2, kMost), kMost>(
        backward_channels(conv, gradients, kMost, context), [&](auto channels) {
          launch_backward<T, decltype(taps)::value, channels>(conv, gradients, context);
        });
  });
}

}  // namespace causal_conv1d::gpu
