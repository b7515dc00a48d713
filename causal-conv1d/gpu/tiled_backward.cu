// Reads `x` and `dout` once, and a history's length on either side of each tile again. It first
// turns `dout` into the gradient of the sums, in shared memory, and takes `dx` and the filter's
// gradient from that. tiled.h says which thread owns what.
#include "filter_gradient.h"
#include "kernels.h"
#include "tiled.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kTileFloats = 7168;

struct Args {
  Conv conv;
  Gradients gradients;
  TileGrid grid;
  FilterGradient filter_gradient;
};

// A channel's threads share the terms of its filter's gradient. Where there are more threads than
// terms, they share each term's positions too, in slices.
struct TermShare {
  int terms, slices;

  CONV_DEVICE TermShare(int width, int lanes) : terms(width + 1), slices(max(lanes / terms, 1)) {}
  CONV_DEVICE int jobs() const { return terms * slices; }
};

template <typename T>
__global__ void __launch_bounds__(kThreads) tiled_backward_kernel(const Args args) {
  wait_for_earlier_kernels();
  __shared__ float tile[kTileFloats];
  __shared__ float sliced_sums[kThreads];
  const Conv& conv = args.conv;
  const Gradients& gradients = args.gradients;
  const Filter& filter = conv.filter;
  const int history = filter.history(), dilation = filter.dilation;
  const TileThread<T> thread(conv, args.grid);
  const TermShare share(filter.width, thread.lanes);
  float* weights = tile + args.grid.tile_channel() * args.grid.pitch;
  float* inputs = weights + 2 * share.terms;
  float* dsums = inputs + args.grid.columns + 2 * history;
  float* dfilter = share.slices > 1 ? sliced_sums + args.grid.tile_channel() * thread.lanes
                                    : weights + share.terms;
  thread.stage_filter(weights);
  for (int job = thread.start(); job < share.jobs(); job += thread.lanes) dfilter[job] = 0.0f;

  // `first` is negative in the tiles of the initial state.
  args.grid.for_each_tile(conv, [&](const Sequence& sequence, int64_t first, int count) {
    const int skipped = first < 0 ? static_cast<int>(-first) : 0;
    T* dx = gradients.dx.at<T>(sequence.row, thread.channel, sequence.begin + first);
    const auto put_dx = [&](int i, float value) {
      Packed<T, 1>::round({value}).store(dx + i * gradients.dx.time_stride);
    };
    if (sequence.status != Status::kLive) {
      for (int i = thread.start(); i < count; i += thread.lanes) {
        if (i >= skipped) put_dx(i, 0.0f);
      }
      return;
    }
    const int reach = count + history;
    const int outputs =
        static_cast<int>(sequence.length - first < reach ? sequence.length - first : reach);
    thread.stage_inputs(inputs, sequence, first - history, history + reach);
    thread.stage(dsums, gradients.dout, sequence, first, reach);
    for (int i = thread.start(); i < skipped; i += thread.lanes) dsums[i] = 0.0f;
    for (int i = outputs + thread.lane; i < reach; i += thread.lanes) dsums[i] = 0.0f;
    const bool masked = needs_masks(conv, sequence, first - history, history + reach);
    // Whether the output at index `i` reads the input `lag` taps before it.
    const auto counts = [&](int i, int lag) {
      return i >= skipped && i < outputs &&
             same_id(conv, sequence.row, first + i - lag * dilation, first + i);
    };

    if (filter.activation != Activation::kIdentity) {
      thread.correlate(
          weights, inputs + skipped, dilation, weights[filter.width], outputs - skipped, masked,
          [&](int i, int tap) { return counts(skipped + i, filter.width - 1 - tap); },
          [&](int i, float sum) {
            dsums[skipped + i] =
                activation_gradient<Math>(filter.activation, sum, dsums[skipped + i]);
          });
      __syncthreads();
    }

    const bool meets_state = first < 0 || (gradients.dfinal && outputs < reach);
    thread.correlate(
        weights, dsums + history, -dilation, 0.0f, count, masked,
        [&](int i, int tap) {
          return counts(i + history - tap * dilation, filter.width - 1 - tap);
        },
        [&](int i, float sum) {
          meets_state
              ? store_input_gradient(conv, gradients, sequence, thread.channel, first + i, sum)
              : put_dx(i, sum);
        });

    for (int job = thread.start(); job < share.jobs(); job += thread.lanes) {
      const int term = job % share.terms, lag = max(filter.width - 1 - term, 0);
      const float* values = inputs + history - lag * dilation;
      float sum = 0.0f;
#pragma unroll 4
      for (int i = skipped + job / share.terms; i < count; i += share.slices) {
        if (!masked || counts(i, lag))
          sum = fmaf(term < filter.width ? values[i] : 1.0f, dsums[i], sum);
      }
      dfilter[job] += sum;
    }
    __syncthreads();
  });

  __syncthreads();
  for (int term = thread.start(); term < share.terms; term += thread.lanes) {
    float sum = 0.0f;
    for (int job = term; job < share.jobs(); job += share.terms) sum += dfilter[job];
    args.filter_gradient.put(args.grid.strip(), thread.channel, term, {sum});
  }
}

}  // namespace

void tiled_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  const int history = conv.filter.history();
  TileGrid grid(conv, kTileFloats, 2 * (conv.filter.width + 1) + 3 * history, 2);
  grid.timeline.lead = gradients.dinitial ? history : 0;
  grid.timeline.gap = grid.timeline.lead + (conv.cu_seqlens ? kTileBatch : 0);
  with_type(conv.x.dtype, [&](auto type) {
    constexpr auto kKernel = tiled_backward_kernel<typename decltype(type)::Type>;
    // A few waves of blocks even out the load, and keep the partial sums small.
    constexpr int kWaves = 4, kMostTiles = 1024;
    const int64_t strips =
        ceil_div<int64_t>(kWaves * resident_blocks<kKernel>(context), grid.blocks_across);
    const int64_t tiles = ceil_div(grid.timeline.columns(conv), strips * grid.columns);
    grid.timeline.strip_columns =
        static_cast<int>(std::clamp<int64_t>(tiles, 1, kMostTiles)) * grid.columns;
    const FilterGradient filter_gradient(conv, gradients, grid.timeline.strips(conv), context);
    launch<kKernel>(grid.blocks_across * filter_gradient.parts,
                    Args{conv, gradients, grid, filter_gradient}, context);
    filter_gradient.finish(context);
  });
}

}  // namespace causal_conv1d::gpu
