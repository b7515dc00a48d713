// A thread owns one token. It reads up to 8 ids, or searches the offsets, and writes a byte.
#include "../common/indexing.h"
#include "../common/launch.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  Conv conv;
  TapMasks masks;
};

CONV_DEVICE TapMask taps_at(const Conv& conv, int64_t batch, int64_t token) {
  int64_t earlier = token;  // tokens of its sequence, or -1 in padding
  if (conv.cu_seqlens) {
    const int64_t index = last_start_up_to(token, conv.sequences + 1,
                                           [&](int64_t i) { return varlen_begin(conv, i); });
    const Sequence sequence = sequence_at(conv, index);
    earlier = sequence.status == Status::kLive ? token - sequence.begin : -1;
  }
  TapMask taps = 0;
#pragma unroll 1
  for (int lag = 0; lag < conv.filter.width; ++lag) {
    const int back = lag * conv.filter.dilation;
    taps |= (conv.seq_idx ? same_id(conv, batch, token - back, token) : back <= earlier) << lag;
  }
  return taps;
}

CONV_DEVICE TapMask reach_at(const Conv& conv, int64_t batch, int64_t token) {
  TapMask taps = 0;
#pragma unroll 1
  for (int lag = 0; lag < conv.filter.width; ++lag) {
    const int64_t target = token + lag * conv.filter.dilation;
    taps |= (target < conv.length && same_id(conv, batch, token, target)) << lag;
  }
  return taps;
}

template <bool kReach>
__global__ void __launch_bounds__(kThreads) tap_masks_kernel(const Args args) {
  pdl_launch_dependents();
  const Conv& conv = args.conv;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t batch = index / conv.length, token = index % conv.length;
  pdl_wait();
  if (batch >= conv.batch_size) return;
  const TapMask taps = kReach ? reach_at(conv, batch, token) : taps_at(conv, batch, token);
  *args.masks.at(batch, token) = static_cast<uint8_t>(taps);
}

}  // namespace

template <>
void launch(const MakeTapMasks& plan, const Call& call, const Workspace& workspace) {
  const bool is_reach = plan.keys[0];
  const Args args = {call.conv, is_reach ? workspace.reach_masks : workspace.tap_masks};
  launch_instance(plan, args, workspace, [](auto, auto reach) { return tap_masks_kernel<reach>; });
}

}  // namespace causal_conv1d::gpu
