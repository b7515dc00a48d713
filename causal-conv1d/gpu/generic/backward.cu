// Reads `x` and `dout` once, and a history's length on either side of each tile again. It first
// turns `dout` into the gradient of the sums, in shared memory, and takes `dx` and the filter's
// gradient from that. tiled.h says which thread owns what.
#include "../auxiliary/filter_gradient.h"
#include "../kernels.h"
#include "tile.h"

namespace causal_conv1d::gpu {
namespace {

constexpr int kTileFloats = 10240;

struct Args {
  Conv conv;
  Gradients gradients;
  TileGrid grid;
  FilterGradient filter_gradient;
};

// A channel's threads share the gradient of its weights as jobs of kSlide taps. Where there are
// more threads than that takes, they share the positions too, in slices.
template <typename T>
class WeightGradient {
 public:
  CONV_DEVICE WeightGradient(const TileThread<T>& thread, float* sums)
      : thread_(thread),
        sums_(sums),
        groups_(ceil_div(thread.conv.filter.width, kSlide)),
        slices_(max(thread.lanes / groups_, 1)) {
    for (int job = thread.start(); job < groups_ * slices_; job += thread.lanes) {
      for (int j = 0; j < kSlide; ++j) sums_[job * kSlide + j] = 0.0f;
    }
  }

  // Adds `dsums[i] * inputs[i + tap * dilation]` for i from `begin` to `end`.
  template <typename Counts>
  CONV_DEVICE void add(const float* dsums, const float* inputs, int begin, int end, bool masked,
                       Counts counts) {
    const Filter& filter = thread_.conv.filter;
    const int dilation = filter.dilation, slice_columns = ceil_div(end - begin, slices_) | 1;
    for (int job = thread_.start(); job < groups_ * slices_; job += thread_.lanes) {
      const int first_tap = job % groups_ * kSlide;
      const int low = begin + job / groups_ * slice_columns, high = min(low + slice_columns, end);
      const float* values = inputs + first_tap * dilation;
      float sums[kSlide] = {};
      if (masked || slide_slack(filter) == 0) {
        for (int i = low; i < high; ++i) {
#pragma unroll
          for (int j = 0; j < kSlide; ++j) {
            if (first_tap + j < filter.width && (!masked || counts(i, first_tap + j)))
              sums[j] = fmaf(dsums[i], values[i + j * dilation], sums[j]);
          }
        }
      } else {
        for (int i = low; i < min(low + dilation, high); ++i)
          slide(dsums + i, dilation, values + i, dilation, ceil_div(high - i, dilation), sums);
      }
#pragma unroll
      for (int j = 0; j < kSlide; ++j) sums_[job * kSlide + j] += sums[j];
    }
  }

  // After a barrier.
  CONV_DEVICE float total(int tap) const {
    float sum = 0.0f;
    for (int slice = 0; slice < slices_; ++slice) sum += sums_[slice * groups_ * kSlide + tap];
    return sum;
  }

 private:
  const TileThread<T>& thread_;
  float* sums_;
  int groups_, slices_;
};

// The filter, the inputs, the dsums, and then the sums of a WeightGradient.
TileNeeds needs_of(const Filter& filter) {
  return {filter.width + 1 + 3 * filter.history() + 2 * slide_slack(filter) + filter.width, 2,
          kSlide};
}

template <typename T>
__global__ void __launch_bounds__(kThreads) generic_backward_kernel(const Args args) {
  pdl_wait();
  __shared__ float tile[kTileFloats];
  const Conv& conv = args.conv;
  const Gradients& gradients = args.gradients;
  const TileGrid& grid = args.grid;
  const Filter& filter = conv.filter;
  const int history = filter.history(), dilation = filter.dilation, newest = filter.width - 1;
  const TileThread<T> thread(conv, grid);
  float* weights = tile + grid.tile_channel() * grid.pitch;
  float* inputs = weights + filter.width + 1;
  float* dsums = inputs + grid.columns + 2 * history + slide_slack(filter);
  WeightGradient<T> dweight(thread, dsums + grid.columns + history + slide_slack(filter));
  float dbias[1][1] = {};
  thread.stage_filter(weights);

  // `first` is negative in the tiles of the initial state.
  grid.for_each_tile(conv, [&](const Sequence& sequence, int64_t first, int count) {
    const int skipped = first < 0 ? static_cast<int>(-first) : 0;
    T* dx = gradients.dx.at<T>(sequence.batch, thread.channel, sequence.begin + first);
    const auto put_dx = [&](int i, float value) {
      Vec<T, 1>::round({value}).store(dx + i * gradients.dx.time_stride);
    };
    if (sequence.status != Status::kLive) {
      for (int i = skipped + thread.start(); i < count; i += thread.lanes) put_dx(i, 0.0f);
      return;
    }
    const int reach = count + history;
    const int outputs =
        static_cast<int>(sequence.length - first < reach ? sequence.length - first : reach);
    thread.stage_inputs(inputs, sequence, first - history, history + reach);
    thread.stage(dsums, gradients.dout, sequence, first, reach);
    for (int i = thread.start(); i < skipped; i += thread.lanes) dsums[i] = 0.0f;
    for (int i = outputs + thread.start(); i < reach; i += thread.lanes) dsums[i] = 0.0f;
    const bool masked = needs_masks(conv, sequence, first - history, history + reach);
    // Whether there is an output at index `i`, and it reads its input at `tap`.
    const auto counts = [&](int i, int tap) {
      return i >= skipped && i < outputs &&
             same_id(conv, sequence.batch, first + i - history + tap * dilation, first + i);
    };

    if (filter.activation != Activation::kIdentity) {
      thread.correlate(
          weights, 1, inputs + skipped, weights[filter.width], outputs - skipped, masked,
          [&](int i, int tap) { return counts(skipped + i, tap); },
          [&](int i, float sum) {
            dsums[skipped + i] =
                activation_gradient<Math>(filter.activation, sum, dsums[skipped + i]);
          });
      __syncthreads();
    }

    const bool meets_state = first < 0 || (gradients.dfinal && outputs < reach);
    thread.correlate(
        weights + newest, -1, dsums, 0.0f, count, masked,
        [&](int i, int lag) { return counts(i + lag * dilation, newest - lag); },
        [&](int i, float sum) {
          meets_state
              ? store_input_gradient(conv, gradients, sequence, thread.channel, first + i, sum)
              : put_dx(i, sum);
        });

    dweight.add(dsums, inputs, min(skipped, count), count, masked, counts);
    float sum = 0.0f;
    for (int i = skipped + thread.start(); i < count; i += thread.lanes)
      sum += !masked || counts(i, newest) ? dsums[i] : 0.0f;
    dbias[0][0] += sum;
    __syncthreads();
  });

  const int low_bit = grid.first_lane_bit();
  // Its barrier serves `dweight` too.
  block_reduce({low_bit, low_bit + kThreadBits - grid.channel_bits}, dbias,
               [&](int, const float (&total)[1]) {
                 if (thread.has_channel)
                   args.filter_gradient.put(grid.strip(), thread.channel, filter.width, total);
               });
  for (int tap = thread.start(); tap < filter.width; tap += thread.lanes)
    args.filter_gradient.put(grid.strip(), thread.channel, tap, {dweight.total(tap)});
}

}  // namespace

void tiled_backward(const Conv& conv, const Gradients& gradients, Context& context) {
  TileGrid grid(conv, kTileFloats, needs_of(conv.filter));
  grid.scheduler.lead = gradients.dinitial ? conv.filter.history() : 0;
  grid.scheduler.gap = grid.scheduler.lead + (conv.cu_seqlens ? kSlide : 0);
  with_type(conv.x.dtype, [&](auto type) {
    constexpr auto kKernel = generic_backward_kernel<typename decltype(type)::Type>;
    // A few waves of blocks even out the load, and keep the partial sums small.
    constexpr int kWaves = 4, kMostTiles = 1024;
    const int64_t ranges =
        ceil_div<int64_t>(kWaves * resident_blocks<kKernel>(context), grid.across.value);
    const int64_t tiles = ceil_div(grid.scheduler.columns(conv), ranges * grid.columns);
    grid.scheduler.range_size =
        static_cast<int>(std::clamp<int64_t>(tiles, 1, kMostTiles)) * grid.columns;
    const FilterGradient filter_gradient(conv, gradients, grid.scheduler.ranges(conv), context);
    launch<kKernel>(grid.across.value * filter_gradient.splits,
                    Args{conv, gradients, grid, filter_gradient}, context);
    filter_gradient.finish(context);
  });
}

}  // namespace causal_conv1d::gpu
