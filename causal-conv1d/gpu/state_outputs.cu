// The outputs that involve states, for a ragged batch whose other outputs were worked out without
// them. A thread owns one channel of one sequence, and slides a window over its first few inputs.
#include "element.h"
#include "kernels.h"
#include "launch.h"
#include "window.h"

namespace causal_conv1d::gpu {
namespace {

// Neighbouring channels share a sector of the states, and neighbouring sequences a page of `x`.
constexpr int kBlockWidth = 8;

struct Args {
  Conv conv;
  View out, final_states;
  TapLayout layout;
  ItemGrid grid;
};

template <int kTaps>
__global__ void __launch_bounds__(kThreads) state_outputs_kernel(const Args args) {
  constexpr int kOutputs = kTaps - 1;
  const Conv& conv = args.conv;
  const ItemPlace place = args.grid.place(blockIdx.x);
  const int64_t channel = place.channel;
  wait_for_earlier_kernels();
  if (place.item >= conv.sequences) return;
  const Sequence sequence = sequence_at(conv, place.item);
  const auto put = [&](int64_t position, float output) {
    store(args.out, sequence.batch, channel, sequence.begin + position, output);
  };
  if (sequence.status == Status::kBadSlot) {
#pragma unroll 1
    for (int64_t position = 0; position < sequence.length; ++position)
      put(position, filler(sequence.status));
  }
  if (sequence.status != Status::kLive) return;

  const int history = conv.filter.history();
  const int outputs = sequence.length < history ? static_cast<int>(sequence.length) : history;
  float inputs[2 * kOutputs];
#pragma unroll
  for (int i = -kOutputs; i < kOutputs; ++i)
    inputs[kOutputs + i] = input_at(conv, sequence, channel, i, i >= -history && i < outputs);
  Window<kTaps, 1> window = {};
  window.filter.load_strided(conv.filter, args.layout.taps, channel);
  finish_state(conv, args.final_states, sequence, channel);
#pragma unroll
  for (int i = -kOutputs; i < kOutputs; ++i) {
    window.push(&inputs[kOutputs + i]);
    if (i < 0) continue;
    float output[1];
    window.output(conv.filter.activation, args.layout.taps, output);
    if (i < outputs) put(i, output[0]);
  }
}

}  // namespace

void state_outputs(const Conv& conv, const View& out, const View& final_states, Context& context) {
  const Args args = {
      conv, out, final_states, {conv.filter, 1}, ItemGrid(conv.channels, kBlockWidth)};
  with_at_least<4, kMaxWindow>(conv.filter.width, [&](auto taps) {
    launch<state_outputs_kernel<taps>>(args.grid.blocks(conv.sequences), args, context);
  });
}

}  // namespace causal_conv1d::gpu
