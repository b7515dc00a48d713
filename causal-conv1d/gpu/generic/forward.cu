// Reads `x` once, and each tile's history again. tiled.h says which thread owns what.
#include "../kernels.h"
#include "tile.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kTileFloats = 5120;

struct Args {
  Conv conv;
  View out;
  TileGrid grid;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) generic_forward_kernel(const Args args) {
  pdl_wait();
  __shared__ float tile[kTileFloats];
  const Conv& conv = args.conv;
  const Filter& filter = conv.filter;
  const int history = filter.history();
  const TileThread<T> thread(conv, args.grid);
  float* weights = tile + args.grid.tile_channel() * args.grid.pitch;
  float* inputs = weights + filter.width + 1;
  thread.stage_filter(weights);

  args.grid.for_each_tile(conv, [&](const Sequence& sequence, int64_t first, int count) {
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

void tiled_forward(const Conv& conv, const View& out, Context& context) {
  const Filter& filter = conv.filter;
  TileGrid grid(conv, kTileFloats,
                {filter.width + 1 + filter.history() + slide_slack(filter), 1, 0});
  grid.scheduler.gap = conv.cu_seqlens ? kSlide : 0;
  grid.scheduler.range_size = grid.columns;
  with_type(conv.x.dtype, [&](auto type) {
    launch<generic_forward_kernel<typename decltype(type)::Type>>(
        grid.across.value * grid.scheduler.ranges(conv), Args{conv, out, grid}, context);
  });
}

}  // namespace causal_conv1d::gpu
