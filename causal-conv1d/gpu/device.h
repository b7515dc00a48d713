// What a plan knows of the card. "SM" stands for AMD's compute unit too.
#pragma once

#include <cstdint>

namespace causal_conv1d::gpu {

#if defined(ROCM_KERNEL)
constexpr bool kBuiltForAmd = true;
#else
constexpr bool kBuiltForAmd = false;
#endif

enum class Family { kHopper, kOtherNvidia, kCdna, kRdna };

struct Device {
  Family family;
  int sm_count;
  // The memory's bandwidth over the cycles of all SMs: 12 on an H100, 18 on an H200. It is 0 on
  // AMD, as HIP reports the clock of the memory's controller, which doesn't give the bandwidth.
  int bytes_per_sm_cycle;

  // CUDA limits the blocks of a grid. HIP limits its threads, and may silently cut a larger one.
  int64_t max_blocks(int threads) const {
    return family == Family::kCdna || family == Family::kRdna ? UINT32_MAX / threads : INT32_MAX;
  }
};

}  // namespace causal_conv1d::gpu
