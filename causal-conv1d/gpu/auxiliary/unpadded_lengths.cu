// A block owns one batch entry, and finds its last real token once for all the channels.
#include "../common/launch.h"
#include "../common/padding.h"

namespace causal_conv1d::gpu {
namespace {

struct Args {
  IndexView seq_idx;
  int64_t length;
  int64_t* unpadded_lengths;
};

__global__ void __launch_bounds__(kThreads) unpadded_lengths_kernel(const Args args) {
  pdl_wait();
  pdl_launch_dependents();
  const int64_t length = count_before_padding<kIndicesInFlight>(
      args.length, [&](int64_t token) { return args.seq_idx(blockIdx.x, token) >= 0; });
  if (threadIdx.x == 0) args.unpadded_lengths[blockIdx.x] = length;
}

}  // namespace

template <>
void launch(const FindUnpaddedLengths& plan, const Call& call, const Workspace& workspace) {
  const Conv& conv = call.conv;
  launch_instance(plan, Args{conv.seq_idx, conv.length, conv.unpadded_lengths}, workspace,
                  [](auto) { return unpadded_lengths_kernel; });
}

}  // namespace causal_conv1d::gpu
