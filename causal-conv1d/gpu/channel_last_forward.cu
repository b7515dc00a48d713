// Reads `x` once and writes `out` once. The few rows before each strip come again from cache.
// channel_last.h says which thread owns what.
#include "channel_last.h"
#include "kernels.h"

#ifndef FWD_BLOCKS
#define FWD_BLOCKS 1
#endif

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View out;
  TapMasks masks;
  WalkGrid grid;
};

template <typename T, int kTaps, int kChannels>
__global__ void __launch_bounds__(kThreads, FWD_BLOCKS)
    channel_last_forward_kernel(const Args args) {
  wait_for_earlier_kernels();
  const Conv& conv = args.conv;
  const int64_t channel = args.grid.group() * kChannels;
  if (channel >= conv.channels) return;

  args.grid.walk(conv, [&](const Sequence& sequence, int64_t first, int rows) {
    RowCursor<T> out = rows_of<T>(args.out, conv, sequence, channel, first);
    if (sequence.status != Status::kLive)
      return fill_rows<kChannels>(out, rows, filler(sequence.status));

    RowStream<T, kChannels, 1> stream({rows_of<const T>(conv.x, conv, sequence, channel, first)},
                                      rows);
    TapMaskReader reader(args.masks, conv.filter, sequence.row, first);
    Window<kTaps, kChannels> window = {};
    begin_walk<T>(window, conv, sequence, channel, first);

    for (int left = rows; left > 0; left -= kChunkRows) {
      const EightMasks masks = reader.next();
      stream.next([&](auto chunk) {
        const auto run = [&](auto form) {
          constexpr bool kPlain = decltype(form)::value;
#pragma unroll
          for (int row = 0; row < kChunkRows; ++row) {
            float outputs[kChannels];
            window.push(chunk(0, row));
            window.output(conv.filter.activation, kPlain ? kAllTaps : masks[row], outputs);
            T* target = out.next();
            if (kPlain || row < left) Packed<T, kChannels>::round(outputs).store(target);
          }
        };
        // Most chunks need no mask and no bound.
        const bool plain = PLAIN_PATH && left >= kChunkRows &&
                           masks.bytes == EightMasks::all((1 << kTaps) - 1).bytes;
        plain ? run(std::true_type{}) : run(std::false_type{});
      });
    }
  });
}

}  // namespace

void channel_last_forward(const Conv& conv, const View& out, Context& context) {
  const TapMasks masks = make_tap_masks(conv, context);
  with_walk_shape(conv, {conv.x, out}, [&](auto type, auto taps, auto channels) {
    constexpr auto kKernel =
        channel_last_forward_kernel<typename decltype(type)::Type, taps, channels>;
    WalkGrid grid(conv.channels / channels, TUNE("fwd_block", kThreads));
    grid.timeline.gap = conv.cu_seqlens ? kChunkRows : 0;
    grid.timeline.strip_columns = TUNE("fwd_rows", 32) * conv.filter.dilation;
    launch<kKernel>(grid.blocks_across * grid.blocks_down(conv), Args{conv, out, masks, grid},
                    context);
  });
}

}  // namespace causal_conv1d::gpu
