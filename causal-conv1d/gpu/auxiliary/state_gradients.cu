// The gradients that involve states. A thread owns one channel and one phase of the dilation at one
// end of a sequence, and slides a stencil over the few outputs there. At the start that gives
// `dinitial`. At the end it works `dx` out again, so that adding `dfinal` costs no second rounding.
#include "../common/element.h"
#include "../common/indexing.h"
#include "../common/launch.h"
#include "../common/stencil.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  Gradients gradients;
  FilterLayout layout;
  ItemGrid grid;
};

template <int kTaps>
__global__ void __launch_bounds__(kThreads) state_gradients_kernel(const Args args) {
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
void launch(const StateGradients& plan, const Call& call, const Workspace& workspace) {
  Args args = {call.conv, call.gradients, {plan.filter, 1}, plan.grid};
  args.conv.filter = plan.filter;
  launch_instance(plan, args, workspace,
                  [](auto, auto taps) { return state_gradients_kernel<taps>; });
}

}  // namespace causal_conv1d::gpu
