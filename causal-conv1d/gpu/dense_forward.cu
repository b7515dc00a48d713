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
  uint32_t threads;
  uint32_t last_first;  // where a row's last walk begins
  WindowLayout layout;
  View out;
  Conv conv;
  View final_states;
};

// Holds the registers to what the walk needs, which the rare ways to load a filter would exceed.
template <int kWeights, bool kPacked>
constexpr int kLeastBlocks = kWeights > 16  ? 3
                             : kWeights > 8 ? 4
                             : kPacked      ? 6
                                            : 8;

// A kPlain call has no states, and a filter of kTaps that Taps::load_whole serves.
template <typename T, int kTaps, int kChannels, int kRows, bool kPacked, bool kPlain>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, (kLeastBlocks<kTaps * kChannels, kPacked>))
    dense_forward_kernel(const Args args) {
  using Shape = RowShape<T, kChannels>;
  using Row = typename Shape::Row;
  const Conv& conv = args.conv;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x, walk = args.groups.quotient(index);
  const uint32_t channel = args.groups.remainder(index) * kChannels,
                 x_row = args.walks_per_row.quotient(walk),
                 first = min(args.walks_per_row.remainder(walk) * kRows, args.last_first);
  Sequence sequence;
  sequence.row = sequence.slot = x_row;
  sequence.has_state = !kPlain && conv.states.values;
  const WalkStart start = {sequence, channel, first, 1};
  RowCursor x = start.rows_of<T>(conv.x);
  wait_for_earlier_kernels();
  if (index >= args.threads) return;

  const IdsOf<kPacked, kRows> ids(conv.seq_idx, x_row, first);
  Row inputs[kRows];
#pragma unroll
  for (int row = 0; row < kRows; ++row) inputs[row] = Shape::load(x.take());
  Window<kTaps, kChannels> window = {};
  begin_walk<Shape, kPlain>(window, conv, args.layout, start);
  if (!kPacked && !kPlain && first == args.last_first && args.final_states) {
    store_last_rows<T, kTaps>(conv, args.final_states, x_row, channel,
                              [&](int lag) { return inputs[kRows - lag]; });
  }

  RowCursor out = start.rows_of<T>(args.out);
  const auto step = [&](Row input, Activation activation, TapMask taps) {
    float outputs[kChannels];
    window.push(input);
    window.output(activation, taps, outputs);
    Row::round(outputs).store(out.take());
  };

  if (!ids.are_plain()) {
#pragma unroll 1
    for (int row = 0; row < kRows; ++row) {
      step(inputs[0], conv.filter.activation, args.layout.taps & ids.taps_at(row));
#pragma unroll
      for (int i = 1; i < kRows; ++i) inputs[i - 1] = inputs[i];
    }
    return;
  }
  const TapMask taps = kPlain ? ~TapMask{0} : plain_taps<kTaps>(args.layout);
  with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) step(inputs[row], activation, taps);
  });
}

template <typename T, int kTaps, int kChannels, int kRows, bool kPacked, bool kPlain = false>
void launch_walks(const Conv& conv, const View& out, const View& final_states, Context& context) {
  const bool saves_states = is_last_rows(conv, final_states, kChannels);
  const int64_t groups = conv.channels / kChannels, walks_per_row = ceil_div(conv.length, kRows);
  const int64_t threads = conv.rows * walks_per_row * groups;
  const Args args = {Divisor(groups),
                     Divisor(walks_per_row),
                     static_cast<uint32_t>(threads),
                     static_cast<uint32_t>(conv.length - kRows),
                     {conv, kChannels},
                     out,
                     conv,
                     saves_states ? final_states : View{}};
  launch<dense_forward_kernel<T, kTaps, kChannels, kRows, kPacked, kPlain>>(
      ceil_div(threads, kThreads), args, context);
  if (!saves_states) save_states(conv, final_states, context);
}

// Whether long walks would leave much of the card idle.
bool is_small(const Conv& conv, const Context& context) {
  constexpr int kElementsThatFill = 96;  // for each thread of one block on each compute unit
  return conv.channels >= kNarrowestModel &&
         conv.rows * conv.channels * conv.length <
             int64_t{compute_units(context)} * kThreads * kElementsThatFill;
}

bool is_plain(const Conv& conv, const View& final_states) {
  const Filter& filter = conv.filter;
  return !conv.states.values && !final_states && filter.width == kFewTaps &&
         filter.weight.dtype == conv.x.dtype && TapLayout(filter, 1).packs;
}

template <typename T, int kTaps, bool kPacked>
void launch_forward(const Conv& conv, const View& out, const View& final_states, Context& context) {
  // More channels help only where they share ids, or the many rows before a walk.
  constexpr int kMost = kMostChannels<T, kTaps, (kPacked || kTaps > kFewTaps ? 32 : 8)>;
  const int channels = channels_for(conv, {conv.x, out}, kMost, context);
  with_at_least<1, 2, kMost>(channels, [&](auto constant) {
    constexpr int kChannels = constant, kRows = long_walk(sizeof(T), kTaps);
    if constexpr (kTaps == kFewTaps) {
      if (is_small(conv, context))
        return launch_walks<T, kTaps, kChannels, kShortWalk, kPacked>(conv, out, final_states,
                                                                      context);
      if constexpr (kChannels == kMost) {
        if (is_plain(conv, final_states))
          return launch_walks<T, kTaps, kChannels, kRows, kPacked, true>(conv, out, {}, context);
      }
    }
    launch_walks<T, kTaps, kChannels, kRows, kPacked>(conv, out, final_states, context);
  });
}

}  // namespace

bool suits_dense_forward(const Conv& conv, const Context& context) {
  if (!is_dense(conv)) return false;
  const bool has_few_taps = conv.filter.width <= kFewTaps;
  if (has_few_taps && is_small(conv, context)) return conv.length >= kShortWalk;
  const int rows = long_walk(size_of(conv.x.dtype), has_few_taps ? kFewTaps : kMaxWindow);
  return conv.length >= rows && floor_modulo(-conv.length, rows) <= conv.length / 4;  // overlap
}

void dense_forward(const Conv& conv, const View& out, const View& final_states, Context& context) {
  with_window(conv, [&](auto type, auto taps) {
    using T = typename decltype(type)::Type;
    if (conv.seq_idx) return launch_forward<T, kFewTaps, true>(conv, out, final_states, context);
    launch_forward<T, taps, false>(conv, out, final_states, context);
  });
}

}  // namespace causal_conv1d::gpu
