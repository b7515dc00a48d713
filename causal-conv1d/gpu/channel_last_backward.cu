// Reads `x` and `dout` once and writes `dx` once. A walk runs kTaps - 1 rows past its end, since
// their outputs depend on its last inputs. channel_last.h says which thread owns what.
#include "channel_last.h"
#include "filter_gradient.h"
#include "kernels.h"

#ifndef BWD_BLOCKS
#define BWD_BLOCKS 1
#endif

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View dout;
  View dx;
  TapMasks masks;
  WalkGrid grid;
  FilterGradient filter_gradient;
};

template <typename T, int kTaps, int kChannels>
CONV_DEVICE void walk_backward(const Args& args, GradientWindow<kTaps, kChannels>& window,
                               const Sequence& sequence, int64_t channel, int64_t first, int rows) {
  constexpr int kDelay = kTaps - 1;
  const Conv& conv = args.conv;
  RowCursor<T> dx = rows_of<T>(args.dx, conv, sequence, channel, first);
  if (sequence.status != Status::kLive) return fill_rows<kChannels>(dx, rows, 0.0f);

  int outputs = rows;
#pragma unroll
  for (int row = 0; row < kDelay; ++row)
    outputs += first + (rows + row) * conv.filter.dilation < sequence.length;
  RowStream<T, kChannels, 2> stream({rows_of<const T>(conv.x, conv, sequence, channel, first),
                                     rows_of<const T>(args.dout, conv, sequence, channel, first)},
                                    outputs);
  TapMaskReader reader(args.masks, conv.filter, sequence.row, first);
  begin_walk<T>(window, conv, sequence, channel, first);
  window.clear_dinputs();
  dx.row -= kDelay * dx.step;

  for (int done = 0; done < rows + kDelay; done += kChunkRows) {
    const EightMasks masks = reader.next().before(outputs - done);
    stream.next([&](auto chunk) {
      const auto run = [&](auto form) {
        constexpr bool kPlain = decltype(form)::value;
#pragma unroll
        for (int row = 0; row < kChunkRows; ++row) {
          window.push(chunk(0, row));
          window.step(conv.filter.activation, kPlain ? kAllTaps : masks[row], chunk(1, row),
                      kPlain || done + row < rows);
          const int finished = done + row - kDelay;
          T* target = dx.next();
          if ((row >= kDelay || done > 0) && (kPlain || finished < rows))
            Packed<T, kChannels>::round(window.finished_dinput()).store(target);
        }
      };
      // Most chunks need no mask and no bound.
      const bool plain = PLAIN_PATH && done + kChunkRows <= rows &&
                         masks.bytes == EightMasks::all((1 << kTaps) - 1).bytes;
      plain ? run(std::true_type{}) : run(std::false_type{});
    });
  }
}

template <typename T, int kTaps, int kChannels>
__global__ void __launch_bounds__(kThreads, BWD_BLOCKS)
    channel_last_backward_kernel(const Args args) {
  wait_for_earlier_kernels();
  const WalkGrid& grid = args.grid;
  const int64_t channel = grid.group() * kChannels;
  const bool has_channels = channel < args.conv.channels;

  GradientWindow<kTaps, kChannels> window = {};
  if (has_channels) {
    grid.walk(args.conv, [&](const Sequence& sequence, int64_t first, int rows) {
      walk_backward<T>(args, window, sequence, channel, first, rows);
    });
  }
  sum_over_threads(window.dfilter, grid.group_bits, kThreadBits);
  if (has_channels && threadIdx.x >> grid.group_bits == 0) {
    args.filter_gradient.put(grid.block_down(), channel, window.dfilter);
  }
}

}  // namespace

void channel_last_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  const TapMasks masks = make_tap_masks(conv, context);
  with_walk_shape(
      conv, {conv.x, gradients.dout, gradients.dx}, [&](auto type, auto taps, auto channels) {
        constexpr auto kKernel =
            channel_last_backward_kernel<typename decltype(type)::Type, taps, channels>;
        WalkGrid grid(conv.channels / channels, TUNE("bwd_block", 32));
        grid.timeline.gap = conv.cu_seqlens ? kChunkRows : 0;
        const int64_t down = std::max<int64_t>(
            TUNE("bwd_waves", 1) * resident_blocks<kKernel>(context) / grid.blocks_across, 1);
        int64_t rows = ceil_div(grid.timeline.columns(conv), down * grid.walks_per_block());
        rows = ceil_div(rows + taps - 1, kChunkRows) * kChunkRows - (taps - 1);
        rows = std::clamp<int64_t>(rows, 2 * kChunkRows - (taps - 1), 2048);
        if (TUNE("bwd_rows", 0)) rows = TUNE("bwd_rows", 0);
        grid.timeline.strip_columns = static_cast<int>(rows) * conv.filter.dilation;
        const FilterGradient filter_gradient(conv, gradients, grid.blocks_down(conv), context);
        launch<kKernel>(grid.blocks_across * filter_gradient.parts,
                        Args{conv, gradients.dout, gradients.dx, masks, grid, filter_gradient},
                        context);
        filter_gradient.finish(context);
      });
}

}  // namespace causal_conv1d::gpu
