// A block owns a few channels over a range of tokens, which it stages tile by tile. A thread takes
// every 32nd token of one channel. Each tensor moves once, plus a history around each tile.
#include "../common/filter_gradient.h"
#include "staged_thread.h"

namespace causal_conv1d::gpu {
namespace {

struct ForwardArgs {
  StagedArgs staged;
  View out;
};

template <typename T, int kTaps, bool kMasked>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kStagedForwardMinBlocks)
    staged_forward_kernel(const ForwardArgs args) {
  __shared__ StagedTile tile;
  const Conv& conv = args.staged.conv;
  const int history = conv.filter.history();
  pdl_wait();
  const StagedThread<T, kTaps, kMasked> thread(args.staged);

  thread.for_each_own_tile([&](const Sequence& sequence, int64_t first, int count) {
    if (skips_output(sequence.status, conv.keeps_padding)) return;
    T* out = thread.template at<T>(args.out, sequence, first);
    if (sequence.status != Status::kLive)
      return thread.fill(out, count, skipped_output(sequence.status));
    StagedLoad<T> x(thread, conv.x, sequence, first - history, history + count);
    __syncthreads();  // the last tile has been read
    float* inputs = x.store_to(tile);
    thread.stage_state(inputs, sequence, first - history);
    __syncthreads();

    const auto masks = thread.masks_from(args.staged.masks, sequence, first);
    with_activation(conv.filter.activation, [&](Activation activation) {
      thread.generate(out, count, [&](int i) {
        float output[1];
        thread.stencil_at(inputs + history + i, -1).output(activation, masks(i), output);
        return output[0];
      });
    });
  });
}

struct BackwardArgs {
  StagedArgs staged;
  TapMasks reach;
  View dout;
  View dx;
  FilterGradient filter_gradient;
};

// The gradient of the sum at the stencil's newest input.
template <int kTaps>
CONV_DEVICE float dsum_of(const Stencil<kTaps, 1>& stencil, Activation activation, TapMask taps,
                          float dout) {
  float sums[1];
  stencil.sum(taps, sums);
  return activation_gradient<Math>(activation, sums[0], dout);
}

// The rows of `dfilter` are the weights by lag, and then the bias.
template <int kTaps>
CONV_DEVICE void add_to_filter(float (&dfilter)[kTaps + 1][1], const Stencil<kTaps, 1>& stencil,
                               TapMask taps, float dsum) {
  if (has_tap(taps, 0)) dfilter[kTaps][0] += dsum;
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) {
    if (has_tap(taps, lag)) dfilter[lag][0] = fmaf(stencil.inputs[lag][0], dsum, dfilter[lag][0]);
  }
}

// An input's gradient, from a stencil over the gradients of the sums that it may reach.
template <int kTaps>
CONV_DEVICE float dinput_of(const Stencil<kTaps, 1>& dsums, TapMask reach) {
  float sum = 0.0f;
#pragma unroll
  for (int lag = 0; lag < kTaps; ++lag) {
    if (has_tap(reach, lag)) sum = fmaf(dsums.filter.weights[lag][0], dsums.inputs[lag][0], sum);
  }
  return sum;
}

// A staged tile of `dout` becomes the dsums, the gradients before the activation, in place, and
// those give `dx`. The halo after a tile is worked out again, since its outputs read the tile's
// last inputs.
template <typename T, int kTaps, bool kMasked>
__global__ void __launch_bounds__(kThreads) staged_backward_kernel(const BackwardArgs args) {
  __shared__ StagedTile x_tile, dout_tile;
  const Conv& conv = args.staged.conv;
  const int history = conv.filter.history();
  pdl_wait();
  const StagedThread<T, kTaps, kMasked> thread(args.staged);
  float dfilter[kTaps + 1][1] = {};

  thread.for_each_own_tile([&](const Sequence& sequence, int64_t first, int count) {
    T* dx = thread.template at<T>(args.dx, sequence, first);
    if (sequence.status != Status::kLive) return thread.fill(dx, count, 0.0f);
    StagedLoad<T> x(thread, conv.x, sequence, first - history, count + 2 * history);
    StagedLoad<T> dout(thread, args.dout, sequence, first, count + history);
    __syncthreads();  // the last tile has been read
    float *inputs = x.store_to(x_tile), *dsums = dout.store_to(dout_tile);
    thread.stage_state(inputs, sequence, first - history);
    __syncthreads();

    const auto masks = thread.masks_from(args.staged.masks, sequence, first);
    const auto stencil_at = [&](int i) { return thread.stencil_at(inputs + history + i, -1); };
    with_activation(conv.filter.activation, [&](Activation activation) {
      thread.generate(dsums, count, [&](int i) {
        const auto stencil = stencil_at(i);
        const TapMask taps = masks(i);
        const float dsum = dsum_of(stencil, activation, taps, dsums[i]);
        add_to_filter(dfilter, stencil, taps, dsum);
        return dsum;
      });
    });
    thread.generate_singly(dsums, count, count + history, [&](int i) {
      if (first + i >= sequence.length) return 0.0f;
      return dsum_of(stencil_at(i), conv.filter.activation, masks(i), dsums[i]);
    });
    __syncthreads();

    const auto reach = thread.masks_from(args.reach, sequence, first);
    thread.generate(dx, count,
                    [&](int i) { return dinput_of(thread.stencil_at(dsums + i, 1), reach(i)); });
  });
  args.filter_gradient.reduce_and_store(args.staged.tiling.grid, args.staged.layout.taps, dfilter);
}

}  // namespace

template <>
void launch(const Staged<false>& plan, const Call& call, const Workspace& workspace) {
  const ForwardArgs args = {{plan.tiling, call, workspace}, call.out};
  launch_instance(plan, args, workspace, CONV_INSTANCES(staged_forward_kernel));
}

template <>
void launch(const Staged<true>& plan, const Call& call, const Workspace& workspace) {
  const BackwardArgs args = {{plan.tiling, call, workspace},
                             workspace.reach_masks,
                             call.gradients.dout,
                             call.gradients.dx,
                             {call, plan.bands, workspace}};
  launch_instance(plan, args, workspace, CONV_INSTANCES(staged_backward_kernel));
}

}  // namespace causal_conv1d::gpu
