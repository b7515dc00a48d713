// A thread's walk is so short that it loads all of it at once. Every walk is whole, so a row's last
// may overlap the one before and store the same values again. Otherwise it reads `x` once and
// writes `out` once. The few rows before each walk come again from cache.
#include "dense.h"
#include "kernels.h"

namespace causal_conv1d::gpu {
namespace {

// Short walks keep the card's accesses close together and its last wave brief, and long ones save
// instructions (H100, H200).
constexpr int long_walk(int element_bytes, int taps) {
  return element_bytes == 4 && taps == kFewTaps ? 8 : 16;
}
constexpr int kShortWalk = 4;  // for small inputs

struct Args {
  Divisor groups, walks_per_row;
  uint32_t last_thread;
  uint32_t last_first;  // where a row's last walk begins
  WindowLayout layout;
  View out;
  Conv conv;
  View final_states;
  PackedBatch batch;
  // Threads that write halves of one sector should do so at the same time (H100).
  bool stores_together;
};

// Holds the registers to what the walk needs, which the rare ways to load a filter would exceed.
template <int kWeights, bool kPacked>
constexpr int kLeastBlocks = kWeights > 16  ? 3
                             : kWeights > 8 ? 4
                             : kPacked      ? 6
                                            : 8;

// A kPlain call has no states, and a filter of kTaps that Taps::load_whole serves.
template <typename T, int kTaps, int kChannels, int kRows, Packing kPacking, bool kPlain>
__global__ void CONV_LAUNCH_BOUNDS(kThreads,
                                   (kLeastBlocks<kTaps * kChannels, kPacking != Packing::kNone>))
    dense_forward_kernel(const Args args) {
  using Shape = RowShape<T, kChannels>;
  using Row = typename Shape::Row;
  const Conv& conv = args.conv;
  // Threads past the last repeat its work, so that all come to a barrier.
  const uint32_t index = min(blockIdx.x * kThreads + threadIdx.x, args.last_thread),
                 walk = args.groups.quotient(index);
  const uint32_t channel = args.groups.remainder(index) * kChannels,
                 x_row = args.walks_per_row.quotient(walk),
                 first = min(args.walks_per_row.remainder(walk) * kRows, args.last_first);
  Sequence sequence;
  sequence.batch = sequence.slot = x_row;
  sequence.has_state = !kPlain && kPacking != Packing::kOffsets && conv.states.values;
  const WalkStart start = {sequence, channel, first, 1};
  RowCursor x = start.rows_of<T>(conv.x);
  wait_for_earlier_kernels();

  RowBounds<kPacking, kRows> bounds(args.batch);
  bounds.turn_to(x_row, first);
  Row inputs[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) inputs[row] = Shape::load(x.take());
  Window<kTaps, kChannels> window = {};
  begin_walk<Shape, kPlain>(window, conv, args.layout, start);
  if (kPacking == Packing::kNone && !kPlain && first == args.last_first && args.final_states) {
    store_last_rows<T, kTaps>(conv, args.final_states, x_row, channel,
                              [&](int lag) { return inputs[kRows - lag]; });
  }

  bounds.share();
  if (kPacking != Packing::kOffsets && args.stores_together) __syncthreads();

  RowCursor out = start.rows_of<T>(args.out);
  const auto step = [&](Row input, Activation activation, TapMask taps) {
    float outputs[kChannels];
    window.push(input);
    window.output(activation, taps, outputs);
    Row::round(outputs).store(out.take());
  };

  if (!bounds.are_plain()) {
    const RowTaps taps = bounds.taps();
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      step(inputs[row], conv.filter.activation, args.layout.taps & taps[row]);
    return;
  }
  const TapMask taps = kPlain ? ~TapMask{0} : plain_taps<kTaps>(args.layout);
  with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) step(inputs[row], activation, taps);
  });
}

template <typename T, int kTaps, int kChannels, int kRows, Packing kPacking, bool kPlain = false>
void launch_walks(const Conv& conv, const View& out, const View& final_states, Context& context) {
  const bool saves_states = is_last_rows(conv, final_states, kChannels);
  const int64_t groups = conv.channels / kChannels, walks_per_row = ceil_div(conv.length, kRows);
  const int64_t threads = conv.batch_size * walks_per_row * groups;
  const Args args = {Divisor(groups),
                     Divisor(walks_per_row),
                     static_cast<uint32_t>(threads - 1),
                     static_cast<uint32_t>(conv.length - kRows),
                     {conv, kChannels},
                     out,
                     conv,
                     saves_states ? final_states : View{},
                     PackedBatch(conv),
                     splits_sectors(out)};
  launch<dense_forward_kernel<T, kTaps, kChannels, kRows, kPacking, kPlain>>(
      ceil_div(threads, kThreads), args, context);
  if (!saves_states) save_states(conv, final_states, context);
}

// Elements for each thread of one block on each compute unit. With fewer, long walks and then wide
// ones would leave much of the card idle (H100).
constexpr int kElementsForLongWalks = 96, kElementsForWideWalks = 512;

bool has_fewer(const Conv& conv, int elements, const Context& context) {
  return conv.channels >= kNarrowestModel &&
         conv.batch_size * conv.channels * conv.length <
             int64_t{compute_units(context)} * kThreads * elements;
}

// A plain kernel would come to its barrier before its rows do.
bool is_plain(const Conv& conv, const View& out, const View& final_states) {
  const Filter& filter = conv.filter;
  return !conv.states.values && !final_states && !splits_sectors(out) && filter.width == kFewTaps &&
         filter.weight.dtype == conv.x.dtype && TapLayout(filter, 1).packs;
}

template <typename T, int kTaps, Packing kPacking>
void launch_forward(const Conv& conv, const View& out, const View& final_states, Context& context) {
  // More channels help only where they share bounds, or the many rows before a walk.
  constexpr int kMost =
      kMostChannels<T, kTaps, (kPacking != Packing::kNone || kTaps > kFewTaps ? 32 : 8)>;
  const int most =
      kPacking != Packing::kNone && has_fewer(conv, kElementsForWideWalks, context) ? 2 : kMost;
  const int channels = channels_for(conv, {conv.x, out}, most, context);
  with_at_least<1, 2, kMost>(channels, [&](auto constant) {
    constexpr int kChannels = constant, kRows = long_walk(sizeof(T), kTaps);
    if constexpr (kTaps == kFewTaps) {
      if (has_fewer(conv, kElementsForLongWalks, context))
        return launch_walks<T, kTaps, kChannels, kShortWalk, kPacking>(conv, out, final_states,
                                                                       context);
      if constexpr (kChannels == kMost) {
        if (is_plain(conv, out, final_states))
          return launch_walks<T, kTaps, kChannels, kRows, kPacking, true>(conv, out, {}, context);
      }
    }
    launch_walks<T, kTaps, kChannels, kRows, kPacking>(conv, out, final_states, context);
  });
}

}  // namespace

bool suits_dense_forward(const Conv& conv, const View& final_states, const Context& context) {
  if (!is_dense(conv) || (conv.cu_seqlens && final_states)) return false;
  const bool has_few_taps = conv.filter.width <= kFewTaps;
  if (has_few_taps && has_fewer(conv, kElementsForLongWalks, context))
    return conv.length >= kShortWalk;
  const int rows = long_walk(size_of(conv.x.dtype), has_few_taps ? kFewTaps : kMaxWindow);
  return conv.length >= rows && floor_modulo(-conv.length, rows) <= conv.length / 4;  // overlap
}

void dense_forward(const Conv& conv, const View& out, const View& final_states, Context& context) {
  with_window(conv, [&](auto type, auto taps) {
    using T = typename decltype(type)::Type;
    if (conv.seq_idx)
      return launch_forward<T, kFewTaps, Packing::kIds>(conv, out, final_states, context);
    if (conv.cu_seqlens)
      return launch_forward<T, kFewTaps, Packing::kOffsets>(conv, out, final_states, context);
    launch_forward<T, taps, Packing::kNone>(conv, out, final_states, context);
  });
}

}  // namespace causal_conv1d::gpu
