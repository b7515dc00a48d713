// A block owns one tile of a few channels, and a thread a share of one channel's outputs. Reads `x`
// once, and each tile's history again, and writes `out` once.
#include "../common/launch.h"
#include "tile.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View out;
  GenericTiling tiling;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) generic_forward_kernel(const Args args) {
  pdl_wait();
  __shared__ float tile[kGenericForwardFloats];
  const Conv& conv = args.conv;
  const Filter& filter = conv.filter;
  const int history = filter.history();
  const TileThread<T> thread(conv, args.tiling);
  float* weights = tile + channel_in_tile(args.tiling) * args.tiling.pitch;
  float* inputs = weights + filter.width + 1;
  thread.stage_filter(weights);

  for_each_tile(args.tiling, conv, [&](const Sequence& sequence, int64_t first, int count) {
    if (skips_output(sequence.status, conv.keeps_padding)) return;
    T* out = args.out.at<T>(sequence.batch, thread.channel, sequence.begin + first);
    const auto put = [&](int i, float value) {
      Vec<T, 1>::round({value}).store(out + i * args.out.time_stride);
    };
    if (sequence.status != Status::kLive) {
      for (int i = thread.start(); i < count; i += thread.lanes)
        put(i, skipped_output(sequence.status));
      return;
    }
    thread.stage_inputs(inputs, sequence, first - history, history + count);
    const bool masked = needs_masks(conv, sequence, first - history, history + count);
    const auto counts = [&](int i, int tap) {
      return same_id(conv, sequence.batch, first + i - history + tap * filter.dilation, first + i);
    };
    thread.correlate(
        weights, 1, inputs, weights[filter.width], count, masked, counts, [&](int i, float sum) {
          put(i, masked && !counts(i, filter.width - 1) ? 0.0f
                                                        : activate<Math>(filter.activation, sum));
        });
    __syncthreads();
  });
}

}  // namespace

template <>
void launch(const GenericForward& plan, const Call& call, const Workspace& workspace) {
  launch_instance(plan, Args{call.conv, call.out, plan.tiling}, workspace,
                  [](auto type) { return generic_forward_kernel<decltype(type)>; });
}

}  // namespace causal_conv1d::gpu
