// The work on states that a main kernel leaves: where they end, their values and their gradients.
#include "../common/indexing.h"
#include "../common/launch.h"
#include "../common/padding.h"
#include "../fusion/hooks.h"

namespace causal_conv1d::gpu {
namespace {

struct LengthArgs {
  IndexView seq_idx;
  int64_t length;
  int64_t* unpadded_lengths;
};

// A block owns one batch entry, and finds its last real token once for all the channels.
__global__ void __launch_bounds__(kThreads) unpadded_lengths_kernel(const LengthArgs args) {
  pdl_wait();
  pdl_launch_dependents();
  const int64_t length = count_before_padding<kIndicesInFlight>(
      args.length, [&](int64_t token) { return args.seq_idx(blockIdx.x, token) >= 0; });
  if (threadIdx.x == 0) args.unpadded_lengths[blockIdx.x] = length;
}

struct SaveArgs {
  Conv conv;
  View final_states;
  ItemGrid grid;
  FusionArgs fusion;
};

// Moves the last inputs of each sequence into its state, for any strides and dtypes. A thread owns
// one channel of one sequence, and moves an element at a time.
template <typename T, Fusion kFusion = Fusion::kNone>
__global__ void __launch_bounds__(kThreads) save_states_kernel(const SaveArgs args) {
  pdl_wait();
  const Conv& conv = args.conv;
  if (conv.cu_seqlens) pdl_launch_dependents();  // hides the launch of check_offsets
  const ItemCell cell = cell_in(args.grid, blockIdx.x);
  if (cell.item >= conv.sequences) return;
  const Sequence sequence = sequence_at(conv, cell.item);
  // In place, an empty sequence leaves its slot alone, even one that `has_initial_state` hides.
  const bool keeps_slot = sequence.length == 0 && args.final_states.data == conv.states.values.data;
  if (sequence.status == Status::kLive && !keeps_slot)
    save_state<kFusion, T>(conv, args.fusion, args.final_states, sequence, cell.group);
}

struct GradientArgs {
  Conv conv;
  Gradients gradients;
  FilterLayout layout;
  ItemGrid grid;
};

// A thread owns one channel and one phase of the dilation at one end of a sequence, and slides a
// stencil over the few outputs there. At the start that gives `dinitial`. At the end it works `dx`
// out again, so that adding `dfinal` costs no second rounding.
template <int kTaps>
__global__ void __launch_bounds__(kThreads) state_gradients_kernel(const GradientArgs args) {
  pdl_wait();
  constexpr int kOutputs = kTaps - 1;
  const Conv& conv = args.conv;
  const Gradients& gradients = args.gradients;
  const int dilation = conv.filter.dilation, history = conv.filter.history();
  const ItemCell cell = cell_in(args.grid, blockIdx.x);
  const int64_t channel = cell.group, item = cell.item;
  const bool at_end = item % 2;
  const int64_t index = dilation == 1 ? item / 2 : item / 2 / dilation;
  if (index >= conv.sequences || !(at_end ? gradients.dfinal : gradients.dinitial)) return;
  const Sequence sequence = unpadded(conv, sequence_at(conv, index));
  const int64_t first =
      item / 2 - index * dilation + (at_end ? sequence.length - kOutputs * dilation : 0);

  float inputs[2 * kOutputs], douts[kOutputs];
#pragma unroll
  for (int i = -kOutputs; i < kOutputs; ++i) {
    const int64_t position = first + i * dilation;
    inputs[kOutputs + i] = input_at(conv, sequence, channel, position,
                                    position >= -history && position < sequence.length);
    if (i >= 0)
      douts[i] = load(gradients.dout, sequence.batch, channel, sequence.begin + position,
                      position >= 0 && position < sequence.length);
  }
  GradientStencil<kTaps, 1> stencil = {};
  stencil.filter.load_strided(conv.filter, args.layout.taps, channel);

  float results[kOutputs];
#pragma unroll
  for (int i = -kOutputs; i < kOutputs; ++i) {
    stencil.push(&inputs[kOutputs + i]);
    if (i < 0) continue;
    const int64_t position = first + i * dilation;
    TapMask taps = position >= 0 && position < sequence.length ? args.layout.taps : 0;
#pragma unroll 1
    for (int lag = 0; conv.seq_idx && taps >> lag != 0; ++lag) {
      if (!same_id(conv, sequence.batch, position - lag * dilation, position)) taps &= ~(1 << lag);
    }
    stencil.step(conv.filter.activation, taps, &douts[i], false);
    results[i] = stencil.dinputs[kTaps - 1][0];
  }
#pragma unroll
  for (int i = 0; i < kOutputs; ++i) {
    const int64_t position = first + (at_end ? i : i - kOutputs) * dilation;
    if (at_end ? position >= 0 && position >= sequence.length - history : position >= -history) {
      store_input_gradient(conv, gradients, sequence, channel, position,
                           at_end ? stencil.dinputs[kOutputs - 1 - i][0] : results[i]);
    }
  }
}

}  // namespace

template <>
void launch(const FindUnpaddedLengths& plan, const Call& call, const Workspace& workspace) {
  const Conv& conv = call.conv;
  launch_instance(plan, LengthArgs{conv.seq_idx, conv.length, conv.unpadded_lengths}, workspace,
                  [](auto) { return unpadded_lengths_kernel; });
}

template <>
void launch(const SaveStates& plan, const Call& call, const Workspace& workspace) {
  const SaveArgs args = {call.conv, call.final_states, plan.grid, FusionArgs(call)};
  launch_instance(plan, args, workspace, CONV_INSTANCES(save_states_kernel));
}

template <>
void launch(const StateGradients& plan, const Call& call, const Workspace& workspace) {
  GradientArgs args = {call.conv, call.gradients, {plan.filter, 1}, plan.grid};
  args.conv.filter = plan.filter;
  launch_instance(plan, args, workspace,
                  [](auto, auto taps) { return state_gradients_kernel<taps>; });
}

}  // namespace causal_conv1d::gpu
