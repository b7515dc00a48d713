// The forward of the commonest call: undilated, and each row of `x` one sequence. A thread's walk
// is so short that it loads all of it at once. Reads `x` once and writes `out` once. The few rows
// before each walk come again from cache.
#include "channel_last.h"
#include "kernels.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kMostRows = 16;
constexpr int kRowsTogether = 4;  // computed with no branch between them

struct Args {
  Conv conv;
  View out;
  View final_states;
  WindowLayout layout;
  int rows;  // of a walk
  Divisor groups, walks_per_row;
  uint32_t threads;
};

template <typename T, int kTaps, int kChannels, int kPieces>
__global__ void __launch_bounds__(kThreads) channel_last_dense_kernel(const Args args) {
  using Shape = RowShape<T, kChannels, kPieces>;
  using Row = typename Shape::Row;
  const Conv& conv = args.conv;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x, walk = args.groups.quotient(index);
  const int64_t channel = args.groups.remainder(index) * kChannels;
  Sequence sequence;
  sequence.row = sequence.slot = args.walks_per_row.quotient(walk);
  sequence.has_state = static_cast<bool>(conv.states.values);
  const int first = args.walks_per_row.remainder(walk) * args.rows;
  const int remaining = static_cast<int>(conv.length) - first, rows = min(remaining, args.rows);
  const RowCursor x = rows_of<T>(conv.x, conv, sequence, channel, first),
                  out = rows_of<T>(args.out, conv, sequence, channel, first);
  wait_for_earlier_kernels();
  if (index >= args.threads) return;

  Row inputs[kMostRows] = {};
#pragma unroll
  for (int row = 0; row < kMostRows; ++row) {
    if (row < rows) inputs[row] = Shape::load(x[row]);
  }
  Window<kTaps, kChannels> window = {};
  begin_walk<Shape>(window, conv, args.layout, sequence, channel, first);
  with_activation(conv.filter.activation, [&](Activation activation) {
#pragma unroll
    for (int row = 0; row < kMostRows; ++row) {
      if (row % kRowsTogether == 0 && row >= rows) break;
      float outputs[kChannels];
      window.push(inputs[row]);
      window.output(activation, plain_taps<kTaps>(args.layout), outputs);
      const Row rounded = Row::round(outputs);
      if (row < rows) rounded.store(out[row]);
    }
  });

  if (!args.final_states || remaining > rows) return;
  Row last[kTaps] = {};
  load_earlier_rows<Shape>(last, conv, args.layout, sequence, channel, conv.length);
#pragma unroll
  for (int lag = 1; lag < kTaps; ++lag) {
    const int column = conv.filter.history() - lag;
    if (column >= 0) last[lag].store(args.final_states.at<T>(sequence.slot, channel, column));
  }
}

// Short walks keep the card's accesses close together and its last wave brief, and long ones save
// instructions (H100, H200). A small input is cut so as to fill the card.
int dense_rows(const Conv& conv, int taps, int channels, const Context& context) {
  int most = kMostRows;
  if (taps == 4 && has_cycles_to_spare(conv.x.dtype, context))
    most = conv.x.dtype == DType::kFloat32 ? 8 : 12;
  constexpr int kBlocksThatFill = 4;  // a compute unit
  const int64_t threads = int64_t{compute_units(context)} * kBlocksThatFill * kThreads;
  const int64_t rows = conv.rows * conv.length * (conv.channels / channels) / threads;
  return static_cast<int>(
      std::clamp<int64_t>(rows / kRowsTogether * kRowsTogether, kRowsTogether, most));
}

template <typename T, int kTaps, int kChannels, int kPieces>
void launch_dense(const Conv& conv, const View& out, const View& final_states, Context& context) {
  const WindowLayout layout(conv, kChannels);
  const bool saves_states = conv.states.columns == conv.filter.history() &&
                            moves_like_x(conv, final_states, kChannels) &&
                            (layout.state_moves_like_x || !conv.states.values);
  const int64_t groups = conv.channels / kChannels;
  const int rows = dense_rows(conv, kTaps, kChannels, context);
  const int64_t walks_per_row = ceil_div(conv.length, rows);
  const int64_t threads = conv.rows * walks_per_row * groups;
  const Args args = {conv,
                     out,
                     saves_states ? final_states : View{},
                     layout,
                     rows,
                     Divisor(groups),
                     Divisor(walks_per_row),
                     static_cast<uint32_t>(threads)};
  launch<channel_last_dense_kernel<T, kTaps, kChannels, kPieces>>(ceil_div(threads, kThreads), args,
                                                                  context);
  if (!saves_states) save_states(conv, final_states, context);
}

}  // namespace

bool suits_channel_last_dense(const Conv& conv) {
  // plain_taps takes two taps for granted.
  return !conv.seq_idx && !conv.cu_seqlens && !conv.states.slot_of && !conv.states.has_values &&
         !conv.states.ring_position && conv.filter.dilation == 1 && conv.filter.width > 1 &&
         conv.rows * conv.channels * conv.length <= INT32_MAX;
}

void channel_last_dense(const Conv& conv, const View& out, const View& final_states,
                        Context& context) {
  // With no rows in flight but its own, a thread has room for twice the weights.
  constexpr int kMostWeights = 32;
  with_window(conv, [&](auto type, auto taps) {
    using T = typename decltype(type)::Type;
    with_forward_shape<kMostChannels<T, taps, kMostWeights>>(
        conv, out, context, [&](auto channels, auto pieces) {
          launch_dense<T, decltype(taps)::value, channels, pieces>(conv, out, final_states,
                                                                   context);
        });
  });
}

}  // namespace causal_conv1d::gpu
