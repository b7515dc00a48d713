// Rows of a few tokens, in either layout. Each tensor moves once, and `dx` replaces `x` in shared
// memory. A block takes a few patches in turn. patch.h says which thread owns what.
#include "filter_gradient.h"
#include "kernels.h"
#include "patch.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  PatchPlan plan;
  Patch x, dout, initial, dfinal, dx, dinitial;
  Filter filter;
  TapLayout layout;
  FilterGradient filter_gradient;
};

template <bool kStates, typename T>
CONV_DEVICE void line_backward(GradientWindow<kPatchTaps, 1>& window, Activation activation,
                               TapMask taps, Line<T> x, Line<T> dout, Line<T> initial,
                               Line<T> dfinal, Line<T> dinitial) {
  constexpr int kDelay = kPatchTaps - 1;
  const auto put = [&](int position, float gradient) {
    const auto rounded = Packed<T, 1>::round({gradient});
    if (position >= 0) x.put(position, rounded);
    if (kStates && position < 0) dinitial.put_by_age(-1 - position, rounded);
  };
  begin_line<kStates>(window, initial);
  window.clear_dinputs();
  walk_line(x, [&](int position, Packed<T, 1> input) {
    window.push(input);
    window.step(activation, taps, dout[position], true);
    put(position - kDelay, window.finished_dinput()[0]);
  });
#pragma unroll
  for (int age = 0; age < kDelay; ++age) {
    const float gradient = window.dinputs[age][0];
    put(x.columns - 1 - age, kStates ? gradient + dfinal.by_age(age)[0] : gradient);
  }
}

template <typename T, bool kStates>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, 7) patch_backward_kernel(const Args args) {
  PatchBlock<T> block(args.plan);
  wait_for_earlier_kernels();
  admit_next_kernel();

  GradientWindow<kPatchTaps, 1> window = {};
  const TapMask taps = opaque(args.layout.taps) | 1;
#pragma unroll 1
  for (int64_t patch = block.part(); block.turn_to(patch); patch += args.filter_gradient.parts) {
    __syncthreads();
    block.load(args.x);
    block.load(args.dout);
    if (kStates) block.load(args.initial), block.load(args.dfinal);
    if (patch == block.part() && block.has_channel())
      window.filter.load<T>(args.filter, args.layout, block.channel());
    block.arrive();
    with_activation(args.filter.activation, [&](Activation activation) {
      block.for_each_row(
          [&](auto... lines) { line_backward<kStates>(window, activation, taps, lines...); },
          args.x, args.dout, args.initial, args.dfinal, args.dinitial);
    });
    __syncthreads();
    block.store(args.dx);
    if (kStates) block.store(args.dinitial);
  }
#pragma unroll
  for (int row = 0; row <= kPatchTaps; ++row) {
    args.filter_gradient.put_row<kPatchTaps>(block.part(), block.channel(), args.layout.taps, row,
                                             window.dfilter[row]);
  }
}

}  // namespace

void patch_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  const int history = conv.filter.history();
  const Patch x(conv, conv.x, conv.length, 0), dout(conv, gradients.dout, conv.length, x.end()),
      initial(conv, conv.states.values, history, dout.end()),
      dfinal(conv, gradients.dfinal, history, initial.end()),
      dinitial(conv, gradients.dinitial, history, dfinal.end());
  const bool any_states = initial.columns + dfinal.columns + dinitial.columns > 0;
  with_patch_shape(conv, any_states, [&](auto type, auto has_states) {
    constexpr auto kKernel = patch_backward_kernel<typename decltype(type)::Type, has_states>;
    const int resident = resident_blocks<kKernel>(context);
    // One patch needs no second launch to add its sums, and that is worth a few steps (H100).
    constexpr int kStepsOfLaunch = 28, kStepsToBeginRow = 2;
    const bool is_brief = conv.batch_size * (conv.length + kStepsToBeginRow) <= kStepsOfLaunch;
    const PatchPlan plan(conv, dinitial.end(), is_brief ? conv.batch_size : 1, resident);
    // More turns save partial sums, but should leave two waves of blocks (H200).
    constexpr int kMostTurns = 4;
    const int64_t turns = std::clamp<int64_t>(
        plan.across.value * plan.patches_down() / (2 * resident), 1, kMostTurns);
    const FilterGradient filter_gradient(conv, gradients, ceil_div(plan.patches_down(), turns),
                                         context);
    const Args args = {plan,           x,           dout,
                       initial,        dfinal,      {conv, gradients.dx, conv.length, x.start},
                       dinitial,       conv.filter, {conv.filter, conv.filter.dilation},
                       filter_gradient};
    launch<kKernel>(plan.across.value * filter_gradient.parts, args, context);
    filter_gradient.finish(context);
  });
}

}  // namespace causal_conv1d::gpu
