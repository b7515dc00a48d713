// A thread owns one position of one row. It reads up to 8 ids, or searches the offsets, and writes
// a byte.
#include "tap_masks.h"
#include "timeline.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  TapMasks masks;
};

__global__ void __launch_bounds__(kThreads) tap_masks_kernel(const Args args) {
  wait_for_earlier_kernels();
  const Conv& conv = args.conv;
  const int64_t row = thread_in_grid() / conv.length, position = thread_in_grid() % conv.length;
  if (row >= conv.rows) return;
  TapMask taps = 0;
  if (conv.cu_seqlens) {
    const int64_t index = last_start_before(position, conv.sequences + 1,
                                            [&](int64_t i) { return ragged_begin(conv, i); });
    const int64_t earlier = position - ragged_begin(conv, index);
#pragma unroll
    for (int lag = 0; lag < kMaxWindow; ++lag)
      taps |= (index < conv.sequences && lag * conv.filter.dilation <= earlier) << lag;
  } else {
#pragma unroll
    for (int lag = 0; lag < kMaxWindow; ++lag)
      taps |= same_id(conv, row, position - lag * conv.filter.dilation, position) << lag;
  }
  *args.masks.at(row, position) = static_cast<uint8_t>(taps & ((1 << conv.filter.width) - 1));
}

}  // namespace

TapMasks make_tap_masks(const Conv& conv, Context& context) {
  if (!conv.seq_idx && !conv.cu_seqlens) return {};
  TapMasks masks;
  masks.dilation = conv.filter.dilation;
  masks.steps = ceil_div(conv.length, masks.dilation);
  const int64_t bytes = conv.rows * masks.dilation * masks.steps + 2 * TapMasks::kMargin;
  masks.bytes = static_cast<uint8_t*>(context.scratch(bytes)) + TapMasks::kMargin;
  launch<tap_masks_kernel>(ceil_div(conv.rows * conv.length, kThreads), Args{conv, masks}, context);
  return masks;
}

}  // namespace causal_conv1d::gpu
