// Reads `x` and `dout` once and writes `dx` once. A walk runs kTaps - 1 rows past its end, since
// their outputs depend on its last inputs. channel_last.h says which thread owns what.
#include "channel_last.h"
#include "filter_gradient.h"
#include "kernels.h"

namespace causal_conv1d::gpu {
namespace {

// Where the rows in flight take registers too, a thread has room for fewer channels.
constexpr int kBackwardWeights = kVendorHasAsyncCopy ? 16 : 8;

struct Args {
  Conv conv;
  View dout;
  View dx;
  TapLayout layout;
  TapMasks masks;
  WalkGrid grid;
  FilterGradient filter_gradient;
};

template <typename T, int kTaps, int kChannels>
CONV_DEVICE void walk_backward(const Args& args, GradientWindow<kTaps, kChannels>& window,
                               const Sequence& sequence, int64_t channel, int64_t first, int rows) {
  constexpr int kDelay = kTaps - 1;
  const Conv& conv = args.conv;
  RowCursor dx = rows_of<T>(args.dx, conv, sequence, channel, first);
  if (sequence.status != Status::kLive) return fill_rows<T, kChannels>(dx, rows, 0.0f);

  const int steps = rows + kDelay, dilation = conv.filter.dilation;
  const int64_t remaining = sequence.length - first;
  const int outputs = remaining >= steps * dilation
                          ? steps
                          : args.grid.dilation.quotient(static_cast<int>(remaining) + dilation - 1);
  RowStream<T, kChannels, 2> stream({rows_of<T>(conv.x, conv, sequence, channel, first),
                                     rows_of<T>(args.dout, conv, sequence, channel, first)},
                                    outputs);
  TapMaskReader reader(args.masks, args.layout.taps, sequence.row, first);
  begin_walk<T>(window, conv, args.layout, sequence, channel, first);
  window.clear_dinputs();

  const TapMask taps = plain_taps<kTaps>(args.layout);
  for (int done = 0; done < steps; done += kChunkRows, dx.advance(kChunkRows)) {
    const EightMasks masks = reader.next();
    auto chunk = stream.next();
    const auto step = [&](const Packed<T, kChannels>(&loaded)[2], Activation activation,
                          TapMask taps, int row, bool owns) {
      window.push(loaded[0]);
      window.step(activation, taps, loaded[1], owns);
      if (row >= kDelay || done > 0)
        Packed<T, kChannels>::round(window.finished_dinput()).store(dx[row - kDelay]);
    };
    if (done + kChunkRows <= outputs && masks.bytes == EightMasks::all(taps).bytes) {
      with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
        for (int row = 0; row < kChunkRows; ++row) {
          step(chunk.rows[row], activation, taps, row,
               row < kChunkRows - kDelay || done + row < rows);
        }
      });
    } else {
#pragma unroll 1
      for (int row = 0; row < min(steps - done, kChunkRows); ++row, chunk.drop_first()) {
        step(chunk.rows[0], conv.filter.activation, done + row < outputs ? masks[row] : 0, row,
             done + row < rows);
      }
    }
  }
}

template <typename T, int kTaps, int kChannels>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, 3) channel_last_backward_kernel(const Args args) {
  wait_for_earlier_kernels();
  const WalkGrid& grid = args.grid;
  const int64_t channel = grid.channel() * kChannels;
  const bool has_channels = channel < args.conv.channels;

  GradientWindow<kTaps, kChannels> window = {};
  if (has_channels) {
    grid.walk(args.conv, [&](const Sequence& sequence, int64_t first, int rows) {
      walk_backward<T>(args, window, sequence, channel, first, rows);
    });
  }
  sum_over_threads(window.dfilter, grid.bits, kThreadBits);
  if (has_channels && grid.item_in_block() == 0) {
    args.filter_gradient.put(grid.block_down(), channel, args.layout.taps, window.dfilter);
  }
}

// Each walk pays for a beginning, a few extra rows and its partial sums, so walks are long, and
// each compute unit gets as many as the next. The lengths were measured on an H200.
int64_t backward_rows(const Conv& conv, const WalkGrid& grid, int units, int resident_blocks) {
  constexpr int kShortest = 13, kWorthAnotherBlock = 48, kWorthAnotherWave = 112;
  constexpr int kLongest = 2048;  // bounds the rounding error of a thread's sums
  const int64_t alone = grid.rows_for(conv, units);
  const int64_t blocks =
      std::clamp<int64_t>(alone / kWorthAnotherBlock * units, units, resident_blocks);
  const int64_t rows = grid.rows_for(conv, blocks);
  const int64_t waves =
      std::max<int64_t>(rows >= 2 * kWorthAnotherWave ? 2 : 1, ceil_div(rows, kLongest));
  return std::clamp<int64_t>(grid.rows_for(conv, waves * blocks), kShortest, kLongest);
}

}  // namespace

void channel_last_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  const TapMasks masks = walk_masks(conv, context);
  with_walk_shape<kBackwardWeights>(
      conv, {conv.x, gradients.dout, gradients.dx}, [&](auto type, auto taps, auto channels) {
        constexpr auto kKernel =
            channel_last_backward_kernel<typename decltype(type)::Type, taps, channels>;
        WalkGrid grid(conv, conv.channels / channels, kThreads / 2);

        grid.set_rows(
            backward_rows(conv, grid, compute_units(context), resident_blocks<kKernel>(context)));
        const FilterGradient filter_gradient(conv, gradients, grid.blocks_down(grid.walks(conv)),
                                             context);
        launch<kKernel>(
            grid.across.value * filter_gradient.parts,
            Args{
                conv, gradients.dout, gradients.dx, {conv.filter, 1}, masks, grid, filter_gradient},
            context);
        filter_gradient.finish(context);
      });
}

}  // namespace causal_conv1d::gpu
