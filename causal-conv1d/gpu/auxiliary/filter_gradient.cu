// A block owns a few neighbouring (term, channel) columns of the partial sums. Its threads share
// the splits among them.
#include "filter_gradient.h"

namespace causal_conv1d::gpu {
namespace {

// Loads that a thread has in flight. The kernel is short, so latency is all that it costs.
constexpr int kBatch = 16;

struct Args {
  FilterGradient gradient;
  int column_bits;
};

__global__ void __launch_bounds__(kThreads) filter_gradient_kernel(const Args args) {
  const FilterGradient& gradient = args.gradient;
  const int64_t columns = (gradient.width + 1) * gradient.channels;
  const int64_t column =
      int64_t{blockIdx.x} << args.column_bits | (threadIdx.x & ((1 << args.column_bits) - 1));
  const int sharer = threadIdx.x >> args.column_bits, sharers = kThreads >> args.column_bits;
  const float* source = gradient.partial_sums + sharer * columns + column;
  int left = column < columns ? static_cast<int>(gradient.splits) - sharer : 0;
  const int term = static_cast<int>(column / gradient.channels);
  const int64_t channel = column - term * gradient.channels;
  pdl_wait();

  float sum[1][1] = {};
#pragma unroll 1
  for (; left > 0; left -= kBatch * sharers) {
    float values[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i, source += sharers * columns) {
      if (i * sharers < left) values[i] = *source;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sum[0][0] += values[i];
  }
  block_reduce({args.column_bits, kThreadBits}, sum, [&](int, const float (&total)[1]) {
    if (column < columns) gradient.put_total(channel, term, total[0]);
  });
}

}  // namespace

FilterGradient::FilterGradient(const Conv& conv, const Gradients& gradients, int64_t splits,
                               Context& context)
    : dweight(gradients.dweight),
      dbias(gradients.dbias),
      channels(conv.channels),
      width(conv.filter.width),
      splits(splits) {
  if (splits > 1) {
    partial_sums =
        static_cast<float*>(context.scratch(splits * (width + 1) * channels * sizeof(float)));
  }
}

void FilterGradient::finish(const Context& context) const {
  if (splits == 1) return;
  const int64_t columns = (width + 1) * channels;
  // Threads share a column until they fill the device, or each has one batch.
  const int64_t sharers = std::min<int64_t>(
      ceil_div(splits, kBatch),
      int64_t{resident_blocks<filter_gradient_kernel>(context)} * kThreads / (2 * columns));
  const int column_bits = kThreadBits - ceil_log2(sharers, kThreads / 2);
  launch<filter_gradient_kernel>(ceil_div(columns, 1 << column_bits), Args{*this, column_bits},
                                 context);
}

}  // namespace causal_conv1d::gpu
