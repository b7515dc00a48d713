// The facts of a card. "SM" stands for AMD's compute unit too.
#pragma once

#include <cstdint>

namespace causal_conv1d::gpu {

#if defined(ROCM_KERNEL)
constexpr bool kBuiltForAmd = true;
#else
constexpr bool kBuiltForAmd = false;
#endif

// The capability that this pass of nvcc compiles for, such as 90, and otherwise 0.
#if defined(__CUDA_ARCH__)
constexpr int kCodeCapability = __CUDA_ARCH__ / 10;
#else
constexpr int kCodeCapability = 0;
#endif

// Whose tuning a card gets. Hopper's is for all code that is launched with PDL, as Blackwell's is.
enum class Family { kHopper, kOtherNvidia, kCdna, kRdna };

inline Family nvidia_family(int code_capability) {
  return code_capability >= 90 ? Family::kHopper : Family::kOtherNvidia;
}

// What an SM of an NVIDIA card holds, and the shared memory that it reserves for each block.
struct SmLimits {
  int threads, shared_kib, reserved_bytes;
};

// A capability that isn't named has at least the limits of the last line, or of Turing.
constexpr SmLimits limits_of(int capability) {
  if (capability < 80) return {1024, 64, 0};
  if (capability == 80) return {2048, 164, 1024};
  if (capability == 90 || capability == 100 || capability == 103) return {2048, 228, 1024};
  return {1536, 100, 1024};
}

struct Device {
  Family family;
  int sm_count;
  // The memory's bandwidth over the cycles of all SMs: 12 on an H100, 18 on an H200. It is 0 on
  // AMD, as HIP reports the clock of the memory's controller, which doesn't give the bandwidth.
  int bytes_per_sm_cycle;
  // An NVIDIA card's, such as 89, and the one that its loaded code was compiled for, such as 80.
  int capability = 0, code_capability = 0;

  bool is_amd() const { return family == Family::kCdna || family == Family::kRdna; }
  bool has_async_copy() const { return !is_amd() && code_capability >= 80; }
  bool has_tensor_cores() const { return has_async_copy(); }  // mma.m16n8k16 came with it

  // CUDA limits the blocks of a grid. HIP limits its threads, and may silently cut a larger one.
  int64_t max_blocks(int threads) const { return is_amd() ? UINT32_MAX / threads : INT32_MAX; }
};

}  // namespace causal_conv1d::gpu
