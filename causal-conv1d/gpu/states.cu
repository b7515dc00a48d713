// The ends of sequences, for any strides and dtypes. These kernels move a few columns for each
// sequence, so neighbouring threads own neighbouring channels and go one element at a time.
#include "element.h"
#include "kernels.h"
#include "launch.h"

namespace causal_conv1d::gpu {
namespace {

// Loads that a thread has in flight.
constexpr int kBatch = 4;

struct SaveArgs {
  Conv conv;
  View target;
  View out;  // for an update
};

// Goes from the oldest column up, so a state that shifts in place is read before it is overwritten.
CONV_DEVICE void save_state(const Conv& conv, const View& target, const Sequence& sequence,
                            int64_t channel) {
  const int64_t columns = conv.states.columns, oldest = sequence.length - columns;
  // A ring keeps the columns that no new input replaces.
  const bool is_ring = static_cast<bool>(conv.states.ring_position);
  const int64_t first = is_ring && oldest < 0 ? 0 : oldest;
  int64_t column = is_ring ? (sequence.oldest_column + first) % columns : 0;
  for (int64_t position = first; position < sequence.length; position += kBatch) {
    float values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool shows =
          position + i < sequence.length && reaches_final_state(conv, sequence, position + i);
      values[i] = shows ? input_at(conv, sequence, channel, position + i) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (position + i < sequence.length) store(target, sequence.slot, channel, column, values[i]);
      column = column + 1 == columns ? 0 : column + 1;
    }
  }
}

// A thread owns one channel of one sequence.
__global__ void __launch_bounds__(kThreads) save_states_kernel(const SaveArgs args) {
  wait_for_earlier_kernels();
  const Conv& conv = args.conv;
  const int64_t index = thread_in_grid() / conv.channels,
                channel = thread_in_grid() % conv.channels;
  if (index >= conv.sequences) return;
  const Sequence sequence = sequence_at(conv, index);
  const bool is_live = sequence.status == Status::kLive;

  for (int64_t position = 0; args.out && position < sequence.length; ++position) {
    const float output =
        is_live ? activate<Math>(conv.filter.activation, sum_at(conv, sequence, channel, position))
                : filler(sequence.status);
    store(args.out, sequence.row, channel, sequence.begin + position, output);
  }
  const bool leaves_slot_alone =
      sequence.length == 0 && args.target.data == conv.states.values.data;
  if (is_live && args.target && !leaves_slot_alone)
    save_state(conv, args.target, sequence, channel);
}

struct GradientArgs {
  Conv conv;
  Gradients gradients;
};

// A thread owns one channel of one column of a sequence's initial or final state. For the final
// state it works the gradient out again, so that `dx` is rounded only once.
__global__ void __launch_bounds__(kThreads) state_gradients_kernel(const GradientArgs args) {
  wait_for_earlier_kernels();
  const Conv& conv = args.conv;
  const Filter& filter = conv.filter;
  const int history = filter.history();
  const int64_t channel = thread_in_grid() % conv.channels,
                place = thread_in_grid() / conv.channels;
  const int64_t index = place / (2 * history);
  const int column = static_cast<int>(place % (2 * history));
  const bool is_initial = column < history;
  if (index >= conv.sequences || !(is_initial ? args.gradients.dinitial : args.gradients.dfinal))
    return;
  const Sequence sequence = sequence_at(conv, index);
  const int64_t position = is_initial ? column - history : sequence.length + column - 2 * history;
  if (!is_initial && position < 0) return;

  float gradient = 0.0f;
  for (int lag = 0; lag < filter.width; ++lag) {
    const int64_t output = position + lag * filter.dilation;
    if (output < 0 || output >= sequence.length || !same_id(conv, sequence.row, position, output))
      continue;
    const float dout = load(args.gradients.dout, sequence.row, channel, sequence.begin + output);
    const float dsum =
        activation_gradient<Math>(filter.activation, sum_at(conv, sequence, channel, output), dout);
    gradient = fmaf(load(filter.weight, 0, channel, filter.width - 1 - lag), dsum, gradient);
  }
  store_input_gradient(conv, args.gradients, sequence, channel, position, gradient);
}

}  // namespace

void save_states(const Conv& conv, const View& target, Context& context) {
  if (!target) return;
  launch<save_states_kernel>(ceil_div(conv.sequences * conv.channels, kThreads),
                             SaveArgs{conv, target, {}}, context);
}

void general_update(const Conv& conv, const View& out, Context& context) {
  launch<save_states_kernel>(ceil_div(conv.sequences * conv.channels, kThreads),
                             SaveArgs{conv, conv.states.values, out}, context);
}

void state_gradients(const Conv& conv, const Gradients& gradients, Context& context) {
  if (!gradients.dinitial && !gradients.dfinal) return;
  const int64_t threads = conv.sequences * 2 * conv.filter.history() * conv.channels;
  launch<state_gradients_kernel>(ceil_div(threads, kThreads), GradientArgs{conv, gradients},
                                 context);
}

}  // namespace causal_conv1d::gpu
