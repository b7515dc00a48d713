// The forward with every option. Reads `x` once and writes `out` once. The few rows before each
// strip come again from cache. channel_last.h says which thread owns what.
#include "channel_last.h"
#include "kernels.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View out;
  WindowLayout layout;
  TapMasks masks;
  WalkGrid grid;
  // The blocks after the walks fill `final_states`, which saves a small input a launch.
  uint32_t walk_blocks;
  View final_states;
  ItemGrid state_grid;
};

template <typename T, int kTaps, int kChannels, int kPieces>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, 5) channel_last_forward_kernel(const Args args) {
  wait_for_earlier_kernels();
  using Shape = RowShape<T, kChannels, kPieces>;
  const Conv& conv = args.conv;
  if (blockIdx.x >= args.walk_blocks) {
    const ItemPlace place = args.state_grid.place(blockIdx.x - args.walk_blocks);
    if (place.item < conv.sequences)
      save_state(conv, args.final_states, sequence_at(conv, place.item), place.channel);
    return;
  }
  const ItemPlace place = args.grid.place(blockIdx.x);
  const int64_t channel = place.channel * kChannels;

  args.grid.walk(conv, place.item, [&](const Sequence& sequence, int64_t first, int rows) {
    RowCursor out = rows_of<T>(args.out, conv, sequence, channel, first);
    if (sequence.status != Status::kLive)
      return fill_rows<T, kChannels>(out, rows, filler(sequence.status));

    RowStream<Shape, 1> stream({rows_of<T>(conv.x, conv, sequence, channel, first)}, rows);
    TapMaskReader reader(args.masks, args.layout.taps, sequence.row, first);
    Window<kTaps, kChannels> window = {};
    begin_walk<Shape>(window, conv, args.layout, sequence, channel, first);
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
// they spend too much on beginning (H100, H200). A small input is cut so as to fill the card once.
int forward_rows(const Conv& conv, int64_t groups, int row_bytes, int units) {
  const int usual = row_bytes < 8 ? 48 : conv.cu_seqlens ? 32 : 24;
  const int64_t once =
      ceil_div(conv.rows * conv.length * groups, 2 * units * kThreads * kChunkRows) * kChunkRows;
  return once <= usual + kChunkRows ? static_cast<int>(once) : usual;
}

template <typename T, int kTaps, int kChannels, int kPieces>
void launch_forward(const Conv& conv, const View& out, const View& final_states, Context& context) {
  WalkGrid grid(conv, conv.channels / kChannels, kThreads);
  grid.cut(conv, forward_rows(conv, grid.channels, kChannels * sizeof(T), compute_units(context)));
  const int64_t walk_blocks = grid.blocks(grid.walks(conv));
  const ItemGrid state_grid(conv.channels, kThreads);
  const Args args = {conv,
                     out,
                     {conv, kChannels},
                     walk_masks(conv, context),
                     grid,
                     static_cast<uint32_t>(walk_blocks),
                     final_states,
                     state_grid};
  launch<channel_last_forward_kernel<T, kTaps, kChannels, kPieces>>(
      walk_blocks + state_grid.blocks(final_states ? conv.sequences : 0), args, context);
}

}  // namespace

bool suits_channel_last(const Conv& conv, std::initializer_list<View> views) {
  const auto has_short_steps = [&](const View& view) {
    return view.time_stride <= INT32_MAX / size_of(view.dtype) / conv.filter.dilation;
  };
  // The walks of a large input have at least four of these columns each.
  const int64_t columns = conv.rows * conv.length + conv.sequences * kChunkRows;
  return conv.filter.width <= kMaxWindow && columns / 4 <= WalkGrid::kMostWalks &&
         std::all_of(views.begin(), views.end(), has_short_steps);
}

void channel_last_forward(const Conv& conv, const View& out, const View& final_states,
                          Context& context) {
  with_window(conv, [&](auto type, auto taps) {
    using T = typename decltype(type)::Type;
    with_forward_shape<kMostChannels<T, taps>>(conv, out, context, [&](auto channels, auto pieces) {
      launch_forward<T, decltype(taps)::value, channels, pieces>(conv, out, final_states, context);
    });
  });
}

}  // namespace causal_conv1d::gpu
