// Rows of a few tokens, in either layout. Each tensor moves once, and the outputs replace the
// inputs in shared memory. patch.h says which thread owns what.
#include "kernels.h"
#include "patch.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  PatchPlan plan;
  Patch x, initial, out, final;
  Filter filter;
  TapLayout layout;
};

template <bool kStates, typename T>
CONV_DEVICE void line_forward(Window<kPatchTaps, 1>& window, Activation activation, TapMask taps,
                              Line<T> x, Line<T> initial, Line<T> final) {
  if constexpr (kStates) {
#pragma unroll
    for (int age = 0; age < kPatchTaps - 1; ++age)
      final.put_by_age(age, age < x.columns ? x.by_age(age) : initial.by_age(age - x.columns));
  }
  begin_line<kStates>(window, initial);
  walk_line(x, [&](int position, Packed<T, 1> input) {
    float output[1];
    window.push(input);
    window.output(activation, taps, output);
    x.put(position, Packed<T, 1>::round(output));
  });
}

template <typename T, bool kStates>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, 7) patch_forward_kernel(const Args args) {
  PatchBlock<T> block(args.plan);
  block.turn_to(block.part());
  wait_for_earlier_kernels();
  admit_next_kernel();

  block.load(args.x);
  if (kStates) block.load(args.initial);
  Window<kPatchTaps, 1> window = {};
  if (block.has_channel()) window.filter.load<T>(args.filter, args.layout, block.channel());
  block.arrive();
  const TapMask taps = opaque(args.layout.taps) | 1;
  with_activation(args.filter.activation, [&](Activation activation) {
    block.for_each_row(
        [&](auto... lines) { line_forward<kStates>(window, activation, taps, lines...); }, args.x,
        args.initial, args.final);
  });
  __syncthreads();
  block.store(args.out);
  if (kStates) block.store(args.final);
}

bool fits_patches(const Conv& conv, const View& result, const Gradients& gradients) {
  const States& states = conv.states;
  const int history = conv.filter.history();
  if (is_packed(conv) || states.slot_of || states.has_values || states.ring_position ||
      states.columns != history || history >= kPatchTaps)
    return false;
  for (const View& state : {states.values, gradients.dfinal, gradients.dinitial}) {
    if (state && state.dtype != conv.x.dtype) return false;
  }
  const int64_t columns =
      gradients.dout ? 2 * conv.length + 3 * history : conv.length + 2 * history;
  return columns <= patch_capacity(size_of(conv.x.dtype)) && conv.channels <= INT32_MAX &&
         has_dense_lines(conv.x, conv.length) == has_dense_lines(result, conv.length);
}

}  // namespace

bool suits_patches(const Conv& conv, const View& result, const Gradients& gradients,
                   const Context& context) {
  // The other kernels begin each row afresh, and are at their best on whole chunks of tokens. The
  // limits were measured on an H100 and an H200.
  constexpr int kAlwaysBelow = 4, kChunk = 8;
  constexpr int kLinesThatFill = 192, kLinesThatFillWell = 4096;  // a compute unit
  if (conv.channels < kThreads / 2 || !fits_patches(conv, result, gradients)) return false;
  if (conv.length < kAlwaysBelow) return true;
  for (const View& view : {conv.x, result, gradients.dout}) {
    if (view && !Patch(conv, view, conv.length, 0).is_wide) return false;
  }
  const bool is_backward = static_cast<bool>(gradients.dout),
             is_channel_first = has_dense_lines(result, conv.length);
  if (is_channel_first ? conv.length % kChunk == 0 : conv.length >= (is_backward ? 2 : 1) * kChunk)
    return false;
  const bool gains_little = !is_backward && (!is_channel_first || conv.length % (kChunk / 2) == 0);
  return lines_of_unit(conv, context) >= (gains_little ? kLinesThatFillWell : kLinesThatFill);
}

void patch_forward(const Conv& conv, const View& out, const View& final_states, Context& context) {
  const bool saves_states = final_states && final_states.dtype == conv.x.dtype;
  const Patch x(conv, conv.x, conv.length, 0),
      initial(conv, conv.states.values, conv.states.columns, x.end()),
      final(conv, saves_states ? final_states : View{}, conv.states.columns, initial.end());
  with_patch_shape(conv, initial.columns + final.columns > 0, [&](auto type, auto has_states) {
    constexpr auto kKernel = patch_forward_kernel<typename decltype(type)::Type, has_states>;
    const PatchPlan plan(conv, final.end(), 1, resident_blocks<kKernel>(context));
    const Args args = {plan,
                       x,
                       initial,
                       {conv, out, conv.length, x.start},
                       final,
                       conv.filter,
                       {conv.filter, conv.filter.dilation}};
    launch<kKernel>(plan.across.value * plan.patches_down(), args, context);
  });
  if (!saves_states) save_states(conv, final_states, context);
}

}  // namespace causal_conv1d::gpu
