// A thread owns one position of one row. It reads up to 8 ids, or searches the offsets, and writes
// a byte.
#include "../common/scheduler.h"
#include "tap_masks.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  TapMasks masks;
};

CONV_DEVICE TapMask taps_at(const Conv& conv, int64_t row, int64_t position) {
  int64_t earlier = position;  // inputs of its sequence, or -1 in padding
  if (conv.cu_seqlens) {
    const int64_t index = last_start_before(position, conv.sequences + 1,
                                            [&](int64_t i) { return varlen_begin(conv, i); });
    const Sequence sequence = sequence_at(conv, index);
    earlier = sequence.status == Status::kLive ? position - sequence.begin : -1;
  }
  TapMask taps = 0;
#pragma unroll 1
  for (int lag = 0; lag < conv.filter.width; ++lag) {
    const int back = lag * conv.filter.dilation;
    taps |= (conv.seq_idx ? same_id(conv, row, position - back, position) : back <= earlier) << lag;
  }
  return taps;
}

CONV_DEVICE TapMask reach_at(const Conv& conv, int64_t row, int64_t position) {
  TapMask taps = 0;
#pragma unroll 1
  for (int lag = 0; lag < conv.filter.width; ++lag) {
    const int64_t target = position + lag * conv.filter.dilation;
    taps |= (target < conv.length && same_id(conv, row, position, target)) << lag;
  }
  return taps;
}

template <bool kReach>
__global__ void __launch_bounds__(kThreads) tap_masks_kernel(const Args args) {
  pdl_launch_dependents();
  const Conv& conv = args.conv;
  const int64_t row = thread_in_grid() / conv.length, position = thread_in_grid() % conv.length;
  pdl_wait();
  if (row >= conv.batch_size) return;
  const TapMask taps = kReach ? reach_at(conv, row, position) : taps_at(conv, row, position);
  *args.masks.at(row, position) = static_cast<uint8_t>(taps);
}

template <bool kReach>
TapMasks make_masks(const Conv& conv, int spacing, Context& context) {
  TapMasks masks;
  masks.spacing = spacing;
  masks.steps = ceil_div(conv.length, spacing);
  const int64_t bytes = conv.batch_size * spacing * masks.steps + 2 * TapMasks::kMargin;
  masks.bytes = static_cast<uint8_t*>(context.scratch(bytes)) + TapMasks::kMargin;
  launch<tap_masks_kernel<kReach>>(ceil_div(conv.batch_size * conv.length, kThreads),
                                   Args{conv, masks}, context);
  return masks;
}

}  // namespace

TapMasks make_tap_masks(const Conv& conv, int spacing, Context& context) {
  if (!is_varlen(conv)) return {};
  return make_masks<false>(conv, spacing, context);
}

TapMasks make_reach_masks(const Conv& conv, Context& context) {
  return make_masks<true>(conv, 1, context);
}

}  // namespace causal_conv1d::gpu
