// A thread owns a few vectors of one (batch, channel) pair, interleaved with those of its
// neighbours, and loads kVecsInFlight of them before it computes any. Reads `x` once and writes
// `out` once; the history before each vector comes from cache.
#include "../common/launch.h"
#include "inputs.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  View out;
  FilterLayout layout;
  TapMasks masks;
  ChannelFirstForward::Tiling tiling;
};

template <typename T, int kTaps, Path kPath>
__global__ void __launch_bounds__(kThreads) channel_first_forward_kernel(const Args args) {
  const Conv& conv = args.conv;
  const auto& tiling = args.tiling;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x, pair = tiling.lanes.quotient(index);
  const uint32_t inner = tiling.inner_size.remainder(pair),
                 outer = tiling.inner_size.quotient(pair);
  const int64_t batch = tiling.channels_are_inner ? outer : inner;
  const int64_t channel = tiling.channels_are_inner ? inner : outer;
  const T* x = conv.x.at<T>(batch, channel, 0);
  T* out = args.out.at<T>(batch, channel, 0);
  // Vectors are aligned in memory, so the first starts this many tokens before the sequence.
  const int misalignment = reinterpret_cast<uintptr_t>(x) / sizeof(T) % kVecSize<T>;
  const int length = static_cast<int>(conv.length), stride = tiling.lanes.value * kVecSize<T>;
  const int start = static_cast<int>(tiling.lanes.remainder(index)) * kVecSize<T> - misalignment;
  pdl_wait();
  if (index >= tiling.threads) return;

  VecWithHistory<T, kTaps> loaded[kVecsInFlight];
  const auto load_from = [&](int base) {
#pragma unroll
    for (int n = 0; n < kVecsInFlight; ++n) {
      const int first = base + n * stride;
      loaded[n] = {};
      if (first < length)
        loaded[n].load(-first, [&](int back) { return x + first - back * kVecSize<T>; });
    }
  };
  load_from(start);
  VecFilter<T, kTaps> filter;
  load_filter<kPath>(filter, conv, args.layout, channel);
#pragma unroll 1
  for (int base = start;; load_from(base += kVecsInFlight * stride)) {
#pragma unroll
    for (int n = 0; n < kVecsInFlight; ++n) {
      const int first = base + n * stride;
      if (first >= length) return;
      // Only a thread's first few vectors can reach before the sequence.
      const bool is_early = n <= kHaloVecs<T, kTaps> && first < kTaps - 1;
      loaded[n].delay_unpacking();
      const auto inputs = inputs_of<kPath>(loaded[n], conv, batch, channel, first, is_early);
      const VecMasks<kPath == Path::kMasked> masks(args.masks, batch, first);
      filter.forward(inputs, masks, {-first, length - first}, out + first);
    }
    // Where one turn always finishes the thread's work, this lets the compiler drop the loop.
    if (max_thread_vecs(kTaps, kPath) <= kVecsInFlight) return;
  }
}

}  // namespace

template <>
void launch(const ChannelFirstForward& plan, const Call& call, const Workspace& workspace) {
  const Filter& filter = call.conv.filter;
  const Args args = {
      call.conv, call.out, {filter, filter.dilation}, workspace.tap_masks, plan.tiling};
  launch_instance(plan, args, workspace, CONV_INSTANCES(channel_first_forward_kernel));
}

}  // namespace causal_conv1d::gpu
