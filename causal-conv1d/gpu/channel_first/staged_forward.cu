// Reads `x` once, besides the history of each tile, and writes `out` once. staged.h says which
// thread owns what.
#include "staged_thread.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kMostTiles = 2;  // of a block (H100, H200)

struct Args {
  StagedPlan plan;
  View out;
};

template <typename T, int kTaps, bool kMasked>
__global__ void __launch_bounds__(kThreads) staged_forward_kernel(const Args args) {
  __shared__ StagedTile tile;
  const StagedPlan& plan = args.plan;
  const Conv& conv = plan.conv;
  const int history = conv.filter.history();
  pdl_wait();
  const StagedThread<T, kTaps, kMasked> thread(plan);

  plan.for_each_tile([&](const Sequence& sequence, int64_t first, int count) {
    T* out = thread.template at<T>(args.out, sequence, first);
    if (sequence.status != Status::kLive)
      return thread.fill(out, count, skipped_output(sequence.status));
    StagedLoad<T> x(thread, conv.x, sequence, first - history, history + count);
    __syncthreads();  // the last tile has been read
    float* inputs = x.land(tile);
    thread.stage_state(inputs, sequence, first - history);
    __syncthreads();

    const auto masks = thread.masks_from(plan.masks, sequence, first);
    with_activation(conv.filter.activation, [&](Activation activation) {
      thread.generate(out, count, [&](int i) {
        float output[1];
        thread.window_at(inputs + history + i, -1).output(activation, masks(i), output);
        return output[0];
      });
    });
  });
}

}  // namespace

bool suits_staged(const Conv& conv, std::initializer_list<View> views) {
  const int64_t positions = conv.batch_size * conv.length;
  if (conv.filter.width > kMaxWindow) return false;
  // The masks take a thread for each position, and unmasked_taps cannot stand in for a single
  // tap's.
  if (conv.seq_idx ? positions > INT32_MAX : conv.filter.width == 1) return false;
  // Where the average sequence is shorter than a team's batch, beginning its tile is most of the
  // work, and the tiled kernels are faster (H200).
  if (positions < conv.sequences * kLaneBatch * kLaneGroup) return false;
  return std::all_of(views.begin(), views.end(),
                     [](const View& view) { return !view || view.time_stride == 1; });
}

void staged_forward(const Conv& conv, const View& out, Context& context) {
  with_staged_shape(conv, [&](auto type, auto taps, auto masked) {
    constexpr auto kKernel = staged_forward_kernel<typename decltype(type)::Type, taps, masked>;
    const StagedPlan plan(conv, conv.filter.history(), kMostTiles,
                          resident_blocks<kKernel>(context), context);
    launch<kKernel>(plan.blocks.across.value * plan.splits(), Args{plan, out}, context);
  });
}

}  // namespace causal_conv1d::gpu
