// Adds up the bands' partial sums. A block owns a few neighbouring (term, channel) columns, and
// its threads share the bands. It reads little and from L2, so latency is all that it costs.
#include "../common/filter_gradient.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  FilterGradient gradient;
  int column_bits;
};

__global__ void __launch_bounds__(kThreads) filter_gradient_kernel(const Args args) {
  const FilterGradient& gradient = args.gradient;
  const int64_t columns = (gradient.width + 1) * gradient.channels;
  const int64_t column =
      int64_t{blockIdx.x} << args.column_bits | (threadIdx.x & ((1 << args.column_bits) - 1));
  const int rank = threadIdx.x >> args.column_bits, ranks = kThreads >> args.column_bits;
  const float* source = gradient.partial_sums + rank * columns + column;
  int left = column < columns ? static_cast<int>(gradient.bands) - rank : 0;
  const int term = static_cast<int>(column / gradient.channels);
  const int64_t channel = column - term * gradient.channels;
  pdl_wait();
  pdl_launch_dependents();

  float sum[1][1] = {};
#pragma unroll 1
  for (; left > 0; left -= kPartialSumsInFlight * ranks) {
    float values[kPartialSumsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kPartialSumsInFlight; ++i, source += ranks * columns) {
      if (i * ranks < left) values[i] = *source;
    }
#pragma unroll
    for (int i = 0; i < kPartialSumsInFlight; ++i) sum[0][0] += values[i];
  }
  block_reduce({args.column_bits, kThreadBits}, sum, [&](int, const float (&total)[1]) {
    if (column < columns) gradient.store_total(channel, term, total[0]);
  });
}

}  // namespace

template <>
void launch(const ReduceFilterGradient& plan, const Call& call, const Workspace& workspace) {
  const Args args = {{call, plan.bands, workspace}, plan.column_bits};
  launch_instance(plan, args, workspace, [](auto) { return filter_gradient_kernel; });
}

}  // namespace causal_conv1d::gpu
