// Reads `x` once and writes `out` once. The few rows before each strip come again from cache.
// channel_last.h says which thread owns what.
#include "channel_last.h"
#include "kernels.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View out;
  TapLayout layout;
  TapMasks masks;
  WalkGrid grid;
  // The blocks after the walks fill `final_states`, which saves a small input a launch.
  uint32_t walk_blocks;
  View final_states;
  ItemGrid state_grid;
};

template <typename T, int kTaps, int kChannels>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, 5) channel_last_forward_kernel(const Args args) {
  wait_for_earlier_kernels();
  const Conv& conv = args.conv;
  if (blockIdx.x >= args.walk_blocks) {
    const uint32_t block = blockIdx.x - args.walk_blocks;
    const int64_t index = args.state_grid.item(block), channel = args.state_grid.channel(block);
    if (index < conv.sequences && channel < conv.channels)
      save_state(conv, args.final_states, sequence_at(conv, index), channel);
    return;
  }
  const int64_t channel = args.grid.channel() * kChannels;
  if (channel >= conv.channels) return;

  args.grid.walk(conv, [&](const Sequence& sequence, int64_t first, int rows) {
    RowCursor out = rows_of<T>(args.out, conv, sequence, channel, first);
    if (sequence.status != Status::kLive)
      return fill_rows<T, kChannels>(out, rows, filler(sequence.status));

    RowStream<T, kChannels, 1> stream({rows_of<T>(conv.x, conv, sequence, channel, first)}, rows);
    TapMaskReader reader(args.masks, args.layout.taps, sequence.row, first);
    Window<kTaps, kChannels> window = {};
    begin_walk<T>(window, conv, args.layout, sequence, channel, first);
    const auto step = [&](Packed<T, kChannels> x, Activation activation, TapMask taps, int row) {
      float outputs[kChannels];
      window.push(x);
      window.output(activation, taps, outputs);
      Packed<T, kChannels>::round(outputs).store(out[row]);
    };

    const TapMask taps = plain_taps<kTaps>(args.layout);
    for (int left = rows; left > 0; left -= kChunkRows, out.advance(kChunkRows)) {
      const EightMasks masks = reader.next();
      auto chunk = stream.next();
      if (left >= kChunkRows && masks.bytes == EightMasks::all(taps).bytes) {
        with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
          for (int row = 0; row < kChunkRows; ++row)
            step(chunk.rows[row][0], activation, taps, row);
        });
      } else {
#pragma unroll 1
        for (int row = 0; row < min(left, kChunkRows); ++row, chunk.drop_first()) {
          step(chunk.rows[0][0], conv.filter.activation, masks[row], row);
        }
      }
    }
  });
}

// Short walks keep the card's accesses close together and its last wave brief. Shorter than these,
// they spend too much on beginning (H200). A small input takes them shorter still, to fill the
// card.
int64_t forward_rows(const Conv& conv, const WalkGrid& grid, int channels, int resident_blocks) {
  const int longest = channels * size_of(conv.x.dtype) >= 8 ? 32 : 56;
  return std::min<int64_t>(ceil_div(grid.rows_for(conv, resident_blocks), kChunkRows) * kChunkRows,
                           longest);
}

}  // namespace

bool suits_channel_last(const Conv& conv, std::initializer_list<View> views) {
  const auto has_short_steps = [&](const View& view) {
    return view.time_stride <= INT32_MAX / size_of(view.dtype) / conv.filter.dilation;
  };
  return conv.filter.width <= kMaxWindow &&
         std::all_of(views.begin(), views.end(), has_short_steps);
}

void channel_last_forward(const Conv& conv, const View& out, const View& final_states,
                          Context& context) {
  const TapMasks masks = walk_masks(conv, context);
  with_walk_shape<16>(conv, {conv.x, out}, [&](auto type, auto taps, auto channels) {
    constexpr auto kKernel =
        channel_last_forward_kernel<typename decltype(type)::Type, taps, channels>;
    WalkGrid grid(conv, conv.channels / channels, kThreads);

    // Rows then start on a chunk.
    if (!conv.cu_seqlens) grid.timeline.gap = static_cast<int>(-conv.length & (kChunkRows - 1));
    grid.set_rows(forward_rows(conv, grid, channels, resident_blocks<kKernel>(context)));
    const int64_t walk_blocks = grid.blocks(grid.walks(conv));
    const ItemGrid state_grid(conv.channels, kThreads);
    launch<kKernel>(walk_blocks + state_grid.blocks(final_states ? conv.sequences : 0),
                    Args{conv,
                         out,
                         {conv.filter, 1},
                         masks,
                         grid,
                         static_cast<uint32_t>(walk_blocks),
                         final_states,
                         state_grid},
                    context);
  });
}

}  // namespace causal_conv1d::gpu
