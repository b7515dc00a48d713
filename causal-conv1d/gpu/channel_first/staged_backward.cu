// A tile of `dout` becomes the gradients of the sums in place, and those give `dx`. The outputs
// after a tile are worked out again, since they depend on its last inputs. staged.h says which
// thread owns what.
#include "../auxiliary/filter_gradient.h"
#include "staged_thread.h"

namespace causal_conv1d::gpu {
namespace {

// Of a block (H100, H200).
template <bool kMasked>
constexpr int kMostTiles = kMasked ? 2 : 16;

struct Args {
  StagedPlan plan;
  TapMasks reach;
  View dout;
  View dx;
  FilterGradient filter_gradient;
};

// The gradient of the sum at the window's newest input.
template <int kTaps>
CONV_DEVICE float dsum_of(const Window<kTaps, 1>& window, Activation activation, TapMask taps,
                          float dout) {
  float sums[1];
  window.sum(taps, sums);
  return activation_gradient<Math>(activation, sums[0], dout);
}

// The rows of `dfilter` are the weights by lag, and then the bias.
template <int kTaps>
CONV_DEVICE void add_to_filter(float (&dfilter)[kTaps + 1][1], const Window<kTaps, 1>& window,
                               TapMask taps, float dsum) {
  if (counts(taps, 0)) dfilter[kTaps][0] += dsum;
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) {
    if (counts(taps, lag)) dfilter[lag][0] = fmaf(window.inputs[lag][0], dsum, dfilter[lag][0]);
  }
}

// An input's gradient, from a window over the gradients of the sums that it may reach.
template <int kTaps>
CONV_DEVICE float dinput_of(const Window<kTaps, 1>& dsums, TapMask reach) {
  float sum = 0.0f;
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) {
    if (counts(reach, lag)) sum = fmaf(dsums.filter.weights[lag][0], dsums.inputs[lag][0], sum);
  }
  return sum;
}

template <typename T, int kTaps, bool kMasked>
__global__ void __launch_bounds__(kThreads) staged_backward_kernel(const Args args) {
  __shared__ StagedTile x_tile, dout_tile;
  const StagedPlan& plan = args.plan;
  const Conv& conv = plan.conv;
  const int history = conv.filter.history();
  pdl_wait();
  const StagedThread<T, kTaps, kMasked> thread(plan);
  float dfilter[kTaps + 1][1] = {};

  plan.for_each_tile([&](const Sequence& sequence, int64_t first, int count) {
    T* dx = thread.template at<T>(args.dx, sequence, first);
    if (sequence.status != Status::kLive) return thread.fill(dx, count, 0.0f);
    StagedLoad<T> x(thread, conv.x, sequence, first - history, count + 2 * history);
    StagedLoad<T> dout(thread, args.dout, sequence, first, count + history);
    __syncthreads();  // the last tile has been read
    float *inputs = x.land(x_tile), *dsums = dout.land(dout_tile);
    thread.stage_state(inputs, sequence, first - history);
    __syncthreads();

    const auto masks = thread.masks_from(plan.masks, sequence, first);
    const auto window_at = [&](int i) { return thread.window_at(inputs + history + i, -1); };
    with_activation(conv.filter.activation, [&](Activation activation) {
      thread.generate(dsums, count, [&](int i) {
        const auto window = window_at(i);
        const TapMask taps = masks(i);
        const float dsum = dsum_of(window, activation, taps, dsums[i]);
        add_to_filter(dfilter, window, taps, dsum);
        return dsum;
      });
    });
    thread.generate_singly(dsums, count, count + history, [&](int i) {
      if (first + i >= sequence.length) return 0.0f;
      return dsum_of(window_at(i), conv.filter.activation, masks(i), dsums[i]);
    });
    __syncthreads();

    const auto reach = thread.masks_from(args.reach, sequence, first);
    thread.generate(dx, count,
                    [&](int i) { return dinput_of(thread.window_at(dsums + i, 1), reach(i)); });
  });
  args.filter_gradient.put_channel(plan.blocks, plan.layout.taps, dfilter);
}

}  // namespace

void staged_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  with_staged_shape(conv, [&](auto type, auto taps, auto masked) {
    constexpr auto kKernel = staged_backward_kernel<typename decltype(type)::Type, taps, masked>;
    const StagedPlan plan(conv, 2 * conv.filter.history(), kMostTiles<masked>,
                          resident_blocks<kKernel>(context), context);
    const TapMasks reach = masked ? make_reach_masks(conv, context) : TapMasks{};
    const FilterGradient filter_gradient(conv, gradients, plan.splits(), context);
    launch<kKernel>(plan.blocks.across.value * plan.splits(),
                    Args{plan, reach, gradients.dout, gradients.dx, filter_gradient}, context);
    filter_gradient.finish(context);
  });
}

}  // namespace causal_conv1d::gpu
