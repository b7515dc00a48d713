// A block owns a few channels over a range of tokens, which it stages tile by tile. A thread takes
// every 32nd token of one channel. Each tensor moves once, plus each tile's history.
#include "staged_thread.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  StagedArgs staged;
  View out;
};

template <typename T, int kTaps, bool kMasked>
__global__ void CONV_LAUNCH_BOUNDS(kThreads, kStagedForwardMinBlocks)
    staged_forward_kernel(const Args args) {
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

}  // namespace

template <>
void launch(const StagedForward& plan, const Call& call, const Workspace& workspace) {
  const Args args = {{plan, call, workspace}, call.out};
  launch_instance(plan, args, workspace, [](auto type, auto... keys) {
    return staged_forward_kernel<TypeOf<decltype(type)>, keys...>;
  });
}

}  // namespace causal_conv1d::gpu
