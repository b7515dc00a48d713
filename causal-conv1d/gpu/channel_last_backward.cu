// Reads `x` and `dout` once and writes `dx` once. A walk runs kTaps - 1 rows past its end, since
// their outputs depend on its last inputs. channel_last.h says which thread owns what.
#include "channel_last.h"
#include "filter_gradient.h"
#include "kernels.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View dout;
  View dx;
  TapLayout layout;
  TapMasks masks;
  WalkGrid grid;
  FilterGradient filter_gradient;
};

template <typename Shape, int kTaps, int kChannels>
CONV_DEVICE void walk_backward(const Args& args, GradientWindow<kTaps, kChannels>& window,
                               const Sequence& sequence, int64_t channel, int64_t first, int rows) {
  using T = typename Shape::T;
  constexpr int kDelay = kTaps - 1;
  const Conv& conv = args.conv;
  RowCursor dx = rows_of<T>(args.dx, conv, sequence, channel, first);
  if (sequence.status != Status::kLive) return fill_rows<T, kChannels>(dx, rows, 0.0f);

  const int steps = rows + kDelay, dilation = conv.filter.dilation;
  const int64_t remaining = sequence.length - first;
  const int outputs = remaining >= steps * dilation
                          ? steps
                          : args.grid.dilation.quotient(static_cast<int>(remaining) + dilation - 1);
  RowStream<Shape, 2> stream({rows_of<T>(conv.x, conv, sequence, channel, first),
                              rows_of<T>(args.dout, conv, sequence, channel, first)},
                             outputs);
  TapMaskReader reader(args.masks, args.layout.taps, sequence.row, first);
  begin_walk<Shape>(window, conv, args.layout, sequence, channel, first);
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
  const ItemPlace place = grid.place(blockIdx.x);
  const int64_t channel = place.channel * kChannels;

  GradientWindow<kTaps, kChannels> window = {};
  grid.walk(args.conv, place.item, [&](const Sequence& sequence, int64_t first, int rows) {
    walk_backward<RowShape<T, kChannels>>(args, window, sequence, channel, first, rows);
  });
  sum_over_threads(window.dfilter, grid.bits, kThreadBits);
  if (grid.depth() == 0 && place.layer < args.filter_gradient.parts) {
    args.filter_gradient.put(place.layer, channel, args.layout.taps, window.dfilter);
  }
}

// Each walk pays for a beginning, a few extra rows and its partial sums, so walks are long. They
// fill whole waves, in which each compute unit has as many as the next. The lengths were measured
// on an H100 and an H200.
int64_t backward_rows(const Conv& conv, const WalkGrid& grid, int row_bytes, int units,
                      int resident_blocks) {
  constexpr int kShortest = 13, kWorthAnotherBlock = 48;
  const int worth_another_wave = row_bytes < 8 ? 256 : 112;
  const int64_t blocks = std::clamp<int64_t>(
      grid.rows_for(conv, units) / kWorthAnotherBlock * units, units, resident_blocks);
  const int64_t waves = std::max<int64_t>(grid.rows_for(conv, blocks) / worth_another_wave, 1);
  return std::clamp<int64_t>(grid.rows_for(conv, waves * blocks), kShortest,
                             2 * worth_another_wave);
}

template <typename T, int kTaps, int kChannels>
void launch_walks(const Conv& conv, const Gradients& gradients, Context& context) {
  constexpr auto kKernel = channel_last_backward_kernel<T, kTaps, kChannels>;
  // A block is a few walks deep, and adds up their sums before it writes them.
  WalkGrid grid(conv, conv.channels / kChannels, kThreads / 2);
  grid.set_rows(backward_rows(conv, grid, kChannels * sizeof(T), compute_units(context),
                              resident_blocks<kKernel>(context)));
  const FilterGradient filter_gradient(conv, gradients, grid.layers(grid.walks(conv)), context);
  const Args args = {
      conv, gradients.dout, gradients.dx, {conv.filter, 1}, walk_masks(conv, context),
      grid, filter_gradient};
  launch<kKernel>(grid.blocks(grid.walks(conv)), args, context);
  filter_gradient.finish(context);
}

template <typename T, int kTaps>
void launch_widest(const Conv& conv, const Gradients& gradients, Context& context) {
  // Where the rows in flight take registers too, a thread has room for fewer weights.
  constexpr int kMost = kMostChannels<T, kTaps, (kVendorHasAsyncCopy ? 16 : 8)>;
  int channels = kMost;
  for (const View& view : {conv.x, gradients.dout, gradients.dx})
    channels = aligned_channels(conv, view, channels);
  with_at_least<1, std::min(2, kMost), kMost>(
      channels, [&](auto constant) { launch_walks<T, kTaps, constant>(conv, gradients, context); });
}

}  // namespace

void channel_last_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  with_window(conv, [&](auto type, auto taps) {
    launch_widest<typename decltype(type)::Type, taps>(conv, gradients, context);
  });
}

}  // namespace causal_conv1d::gpu
