// The forward with every option. Reads `x` once and writes `out` once. The few rows before each
// strip come again from cache. channel_last.h says which thread owns what.
#include "../kernels.h"
#include "tile.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View out;
  WindowLayout layout;
  TapMasks masks;
  ThreadTiling grid;
  // The blocks after the walks fill `final_states`, which saves a small input a launch.
  uint32_t walk_blocks;
  View final_states;
  bool saves_rows;  // a thread has as many channels of a state as of a walk, and otherwise one
  ItemGrid state_grid;
  // Where those are the initial states, the walk that begins a sequence saves its rows instead.
  bool saves_in_place;
};

template <typename Access, int kTaps>
CONV_DEVICE void save_last_tokens(const Args& args, const Sequence& sequence, int64_t channel) {
  typename Access::Token last[kTaps] = {};
  load_history<Access>(last, args.conv, args.layout, {sequence, channel, sequence.length, 1});
  store_final_state<typename Access::T, kTaps>(args.conv, args.final_states, sequence.slot, channel,
                                               [&](int lag) { return last[lag]; });
}

// Gives the walk that begins a sequence all the outputs that read its state.
CONV_DEVICE void keep_head_whole(const Conv& conv, const Sequence& sequence, int64_t& first,
                                 int& rows) {
  const int history = conv.filter.history();
  if (first >= history) return;
  const int head = sequence.length < history ? static_cast<int>(sequence.length) : history;
  const int end = max(static_cast<int>(first) + rows, head);
  if (first > 0) first = head;
  rows = end - static_cast<int>(first);
}

template <typename Access, int kTaps>
CONV_DEVICE void save_final_state(const Args& args, const ItemPlace& place) {
  const Conv& conv = args.conv;
  if (place.item >= conv.sequences) return;
  const Sequence sequence = sequence_at(conv, place.item);
  if (!args.saves_rows) return save_state(conv, args.final_states, sequence, place.channel);
  save_last_tokens<Access, kTaps>(args, sequence, place.channel * Access::kChannels);
}

template <typename T, int kTaps, int kChannels, int kPieces>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, 5) channel_last_forward_kernel(const Args args) {
  pdl_wait();
  using Access = TokenAccess<T, kChannels, kPieces>;
  const Conv& conv = args.conv;
  if (blockIdx.x >= args.walk_blocks)
    return save_final_state<Access, kTaps>(args,
                                           args.state_grid.place(blockIdx.x - args.walk_blocks));
  const ItemPlace place = args.grid.place(blockIdx.x);
  const int64_t channel = place.channel * kChannels;

  args.grid.walk(conv, place.item, [&](const Sequence& sequence, int64_t first, int rows) {
    if (args.saves_in_place) keep_head_whole(conv, sequence, first, rows);
    if (rows == 0) return;
    const TileStart start = {sequence, channel, first, conv.filter.dilation};
    TokenCursor out = start.cursor<T>(args.out);
    if (sequence.status != Status::kLive)
      return fill_tokens<T, kChannels>(out, rows, skipped_output(sequence.status));

    TokenPipeline<Access, 1> stream({start.cursor<T>(conv.x)}, rows);
    TapMaskReader reader(args.masks, args.layout.taps, sequence.batch, first);
    Window<kTaps, kChannels> window = {};
    begin_tile<Access>(window, conv, args.layout, start);
    if (args.saves_in_place && first == 0) save_last_tokens<Access, kTaps>(args, sequence, channel);
    const auto step = [&](Vec<T, kChannels> x, Activation activation, TapMask taps) {
      float outputs[kChannels];
      window.push(x);
      window.output(activation, taps, outputs);
      Vec<T, kChannels>::round(outputs).store(out.take());
    };

    const TapMask taps = unmasked_taps<kTaps>(args.layout);
    for (int left = rows; left > 0; left -= kChunkTokens) {
      const EightMasks masks = reader.next();
      auto chunk = stream.next();
      if (left >= kChunkTokens && masks.bytes == EightMasks::all(taps).bytes) {
        with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
          for (int row = 0; row < kChunkTokens; ++row) step(chunk.rows[row][0], activation, taps);
        });
      } else {
#pragma unroll 1
        for (int row = 0; row < min(left, kChunkTokens); ++row, chunk.drop_first()) {
          step(chunk.rows[0][0], conv.filter.activation, masks[row]);
        }
      }
    }
  });
}

// Short walks keep the card's accesses close together and its last wave brief. Shorter than these,
// they spend too much on beginning (H100, H200). A small input is cut so as to give each compute
// unit two blocks, and one chunk more is worth it where that saves a second wave.
int forward_rows(const Conv& conv, int64_t groups, int row_bytes, int units, int resident_blocks) {
  const int usual = row_bytes < 8 ? 48 : conv.cu_seqlens ? 32 : 24, most = usual + kChunkTokens;
  const auto rows_for = [&](int blocks) {
    return ceil_div(conv.batch_size * conv.length * groups, blocks * kThreads * kChunkTokens) *
           kChunkTokens;
  };
  if (rows_for(2 * units) <= most) return static_cast<int>(rows_for(2 * units));
  return rows_for(resident_blocks) == most ? most : usual;
}

template <typename T, int kTaps, int kChannels, int kPieces>
void launch_forward(const Conv& conv, const View& out, const View& final_states, Context& context) {
  constexpr auto kKernel = channel_last_forward_kernel<T, kTaps, kChannels, kPieces>;
  ThreadTiling grid(conv, conv.channels / kChannels, kThreads);
  grid.cut(conv, forward_rows(conv, grid.channels, kChannels * sizeof(T), sm_count(context),
                              resident_blocks<kKernel>(context)));
  const int64_t walk_blocks = grid.blocks(grid.walks(conv));
  const bool saves_rows = is_last_rows(conv, final_states, kChannels);
  const ItemGrid state_grid(saves_rows ? grid.channels : conv.channels, kThreads);
  const bool is_apart = !overlaps_states(conv, final_states);
  const bool saves_in_place = saves_rows && is_the_states(conv, final_states);
  const Args args = {conv,
                     out,
                     {conv, kChannels},
                     walk_masks(conv, context),
                     grid,
                     static_cast<uint32_t>(walk_blocks),
                     final_states,
                     saves_rows,
                     state_grid,
                     saves_in_place};
  launch<kKernel>(walk_blocks + state_grid.blocks(final_states && is_apart ? conv.sequences : 0),
                  args, context);
  if (!is_apart && !saves_in_place) save_states(conv, final_states, context);
}

// Calls `body(channels, pieces)` with the widest TokenAccess that a forward can use.
template <int kMost, typename Body>
void with_forward_shape(const Conv& conv, const View& out, const Context& context, Body body) {
  const int stored = channels_for(conv, {out}, kMost, context),
            loaded = aligned_channels(conv, conv.x, stored);
  // A slice of a wider tensor may be less aligned than the result.
  if constexpr (kMost == 4) {
    if (stored == 4 && loaded == 2) return body(Constant<4>{}, Constant<2>{});
  }
  with_at_least<1, 2, kMost>(loaded, [&](auto channels) { body(channels, Constant<1>{}); });
}

}  // namespace

bool suits_channel_last(const Conv& conv, std::initializer_list<View> views) {
  const auto has_short_steps = [&](const View& view) {
    return view.time_stride <= INT32_MAX / size_of(view.dtype) / conv.filter.dilation;
  };
  // The walks of a large input have at least four of these columns each.
  const int64_t columns = conv.batch_size * conv.length + conv.sequences * kChunkTokens;
  return conv.filter.width <= kMaxWindow && columns / 4 <= ThreadTiling::kMostWalks &&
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
