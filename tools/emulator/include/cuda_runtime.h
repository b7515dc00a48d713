// As much of CUDA as the kernels use, for a host compiler. device.cpp runs the threads.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

#define CONV_EMULATED

// AddressSanitizer guards a template's static arrays only where they are private to a file.
#define __global__ __attribute__((internal_linkage))
#define __device__ __global__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
// One block runs at a time. shared.ld gathers these arrays, so that each block can start on NaN.
#define __shared__ __attribute__((section(".emulated_shared"))) static

// Every grid and block has one axis.
struct dim3 {
  unsigned x;
  constexpr dim3(unsigned x = 1) : x(x) {}
};

// Vectors, as UBSan checks their alignment on every whole access and skips that of a struct's copy.
using uint2 = unsigned __attribute__((ext_vector_type(2)));
using uint4 = unsigned __attribute__((ext_vector_type(4)));

extern dim3 threadIdx, blockIdx;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrWarpSize,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor,
  cudaDevAttrClockRate,
  cudaDevAttrMemoryClockRate,
  cudaDevAttrGlobalMemoryBusWidth,
};
using cudaStream_t = struct Stream*;

namespace emulator {

cudaError_t launch(dim3 grid, dim3 block, const std::function<void()>& thread);

void start_copy(void* shared, const void* value, int bytes);
void wait_for_copies(int pending_groups);

// The twin of cp.async. A copy lands as late as it may, and until then its target is NaN.
struct AsyncCopy {
  static constexpr bool kAvailable = true;

  template <int kBytes>
  static void start(void* shared, const void* global) {
    // Whole accesses, so that the sanitizers check the bounds and alignment of both ends.
    constexpr int kWords = kBytes / 4;
    using Words = unsigned __attribute__((ext_vector_type(kWords)));
    const Words value = *static_cast<const Words*>(global);
    *static_cast<Words*>(shared) = ~Words{};
    start_copy(shared, &value, kBytes);
  }
  static void start_in_line(void* shared, const void* global) { start<16>(shared, global); }
  static void commit_group();
  template <int kPending>
  static void wait() {
    wait_for_copies(kPending);
  }
};

}  // namespace emulator

int __syncthreads_or(int predicate);
inline void __syncthreads() { __syncthreads_or(0); }
// All 32 lanes of a group must call it.
float __shfl_sync(unsigned lanes, float value, int source, int width);
inline float __shfl_xor_sync(unsigned lanes, float value, int mask) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ mask, 32);
}
inline bool __all_sync(unsigned lanes, bool condition) {
  for (int mask = 1; mask < 32; mask *= 2)
    condition &= __shfl_xor_sync(lanes, condition, mask) != 0;
  return condition;
}

// Both arguments have one type, as mixing them picks different overloads under CUDA and HIP.
using std::max, std::min;

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

template <typename Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  static_assert(sizeof(Parameters) <= 4096, "too large for a kernel's parameters");
  return emulator::launch(grid, block, [&] { kernel(*static_cast<Parameters*>(arguments[0])); });
}
