// A block owns a few channels, and a thread a share of one channel of each tile. Each tensor moves
// once, plus a history around each tile.
#include "../common/filter_gradient.h"
#include "tile.h"

namespace causal_conv1d::gpu {
namespace {

struct ForwardArgs {
  Conv conv;
  View out;
  GenericTiling tiling;
};

// A block has one tile.
template <typename T>
__global__ void __launch_bounds__(kThreads) generic_forward_kernel(const ForwardArgs args) {
  pdl_wait();
  __shared__ float tile[kGenericForwardFloats];
  const Conv& conv = args.conv;
  const Filter& filter = conv.filter;
  const int history = filter.history();
  const TileThread<T> thread = {conv, args.tiling, tile};
  thread.stage_filter();

  thread.for_each_own_tile([&](const Sequence& sequence, int64_t first, int count) {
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
    thread.stage_inputs(sequence, first - history, history + count);
    const bool masked = needs_masks(conv, sequence, first - history, history + count);
    const auto counts = [&](int i, int tap) {
      return same_id(conv, sequence.batch, first + i - history + tap * filter.dilation, first + i);
    };
    const auto finish = [&](int i, float sum) {
      const bool is_padding = masked && !counts(i, filter.width - 1);
      put(i, is_padding ? 0.0f : activate<Math>(filter.activation, sum));
    };
    thread.correlate(thread.weights, 1, thread.inputs, thread.weights[filter.width], count, masked,
                     counts, finish);
    __syncthreads();
  });
}

struct BackwardArgs {
  Conv conv;
  Gradients gradients;
  GenericTiling tiling;
  FilterGradient filter_gradient;
};

// A channel's threads share the gradient of its weights as jobs of kSlide taps. Where there are
// more threads than that takes, each takes a share of the tokens too.
template <typename T>
class WeightGradient {
 public:
  CONV_DEVICE WeightGradient(const TileThread<T>& thread, float* sums)
      : thread_(thread),
        sums_(sums),
        groups_(ceil_div(thread.conv.filter.width, kSlide)),
        shares_(max(thread.lanes / groups_, 1)) {
    for (int job = thread.start(); job < groups_ * shares_; job += thread.lanes) {
      for (int j = 0; j < kSlide; ++j) sums_[job * kSlide + j] = 0.0f;
    }
  }

  // Adds `dsums[i] * inputs[i + tap * dilation]` for i from `begin` to `end`.
  template <typename Counts>
  CONV_DEVICE void add(const float* dsums, const float* inputs, int begin, int end, bool masked,
                       Counts counts) {
    const Filter& filter = thread_.conv.filter;
    const int dilation = filter.dilation, share_tokens = ceil_div(end - begin, shares_) | 1;
    for (int job = thread_.start(); job < groups_ * shares_; job += thread_.lanes) {
      const int first_tap = job % groups_ * kSlide;
      const int low = begin + job / groups_ * share_tokens, high = min(low + share_tokens, end);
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
    for (int share = 0; share < shares_; ++share) sum += sums_[share * groups_ * kSlide + tap];
    return sum;
  }

 private:
  const TileThread<T>& thread_;
  float* sums_;
  int groups_, shares_;
};

// A block has a range of tiles. It first turns a tile of `dout` into the dsums, the gradients
// before the activation, and takes `dx` and the filter's gradient from those.
template <typename T>
__global__ void __launch_bounds__(kThreads) generic_backward_kernel(const BackwardArgs args) {
  pdl_wait();
  __shared__ float tile[kGenericBackwardFloats];
  const Conv& conv = args.conv;
  const Gradients& gradients = args.gradients;
  const GenericTiling& tiling = args.tiling;
  const Filter& filter = conv.filter;
  const int history = filter.history(), dilation = filter.dilation, newest = filter.width - 1;
  const TileThread<T> thread = {conv, tiling, tile};
  float* dsums = thread.inputs + tiling.tile_tokens + 2 * history + slide_slack(filter);
  WeightGradient<T> dweight(thread, dsums + tiling.tile_tokens + history + slide_slack(filter));
  float dbias[1][1] = {};
  thread.stage_filter();

  // `first` is negative in the tiles of the initial state.
  thread.for_each_own_tile([&](const Sequence& sequence, int64_t first, int count) {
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
    thread.stage_inputs(sequence, first - history, history + reach);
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
          thread.weights, 1, thread.inputs + skipped, thread.weights[filter.width],
          outputs - skipped, masked, [&](int i, int tap) { return counts(skipped + i, tap); },
          [&](int i, float sum) {
            dsums[skipped + i] =
                activation_gradient<Math>(filter.activation, sum, dsums[skipped + i]);
          });
      __syncthreads();
    }

    const Sequence real = unpadded(conv, sequence);
    const bool meets_state = first < 0 || (gradients.dfinal && real.length < first + reach);
    thread.correlate(
        thread.weights + newest, -1, dsums, 0.0f, count, masked,
        [&](int i, int lag) { return counts(i + lag * dilation, newest - lag); },
        [&](int i, float sum) {
          meets_state ? store_input_gradient(conv, gradients, real, thread.channel, first + i, sum)
                      : put_dx(i, sum);
        });

    dweight.add(dsums, thread.inputs, min(skipped, count), count, masked, counts);
    float sum = 0.0f;
    for (int i = skipped + thread.start(); i < count; i += thread.lanes)
      sum += !masked || counts(i, newest) ? dsums[i] : 0.0f;
    dbias[0][0] += sum;
    __syncthreads();
  });

  const int low_bit = thread.first_lane_bit();
  const auto store_dbias = [&](int, const float (&total)[1]) {
    if (thread.has_channel)
      args.filter_gradient.store_band(thread.range(), thread.channel, filter.width, total);
  };
  // Its barrier serves `dweight` too.
  block_reduce({low_bit, low_bit + kThreadBits - tiling.channel_bits}, dbias, store_dbias);
  for (int tap = thread.start(); tap < filter.width; tap += thread.lanes)
    args.filter_gradient.store_band(thread.range(), thread.channel, tap, {dweight.total(tap)});
}

}  // namespace

template <>
void launch(const GenericForward& plan, const Call& call, const Workspace& workspace) {
  launch_instance(plan, ForwardArgs{call.conv, call.out, plan.tiling}, workspace,
                  CONV_INSTANCES(generic_forward_kernel));
}

template <>
void launch(const GenericBackward& plan, const Call& call, const Workspace& workspace) {
  const BackwardArgs args = {call.conv, call.gradients, plan.tiling, {call, plan.bands, workspace}};
  launch_instance(plan, args, workspace, CONV_INSTANCES(generic_backward_kernel));
}

}  // namespace causal_conv1d::gpu
