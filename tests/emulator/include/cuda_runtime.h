// As much of CUDA as the kernels use, for a host compiler. device.cpp runs the threads.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

// AddressSanitizer guards a template's static arrays only where they are private to a file.
#define __global__ __attribute__((internal_linkage))
#define __device__ __global__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
// One block runs at a time. shared.ld gathers these arrays, so that each block can start on NaN.
#define __shared__ __attribute__((section(".emulated_shared"))) static

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// Vectors, as UBSan checks their alignment on every whole access and skips that of a struct's copy.
using uint2 = unsigned __attribute__((ext_vector_type(2)));
using uint4 = unsigned __attribute__((ext_vector_type(4)));

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
extern int warpSize;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrClockRate,
  cudaDevAttrMemoryClockRate,
  cudaDevAttrGlobalMemoryBusWidth,
};
using cudaStream_t = struct Stream*;

namespace emulator {

cudaError_t launch(dim3 grid, dim3 block, const std::function<void()>& thread);

// Waits for the other lanes of this thread's group of `width`, and returns the value of `lane`.
uint64_t exchange(uint64_t value, int lane, int width);

template <typename To, typename From>
To bits_as(From value) {
  To result{};
  std::memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

inline int lane_in(int width) {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % width;
}

}  // namespace emulator

int __syncthreads_or(int predicate);
inline void __syncthreads() { __syncthreads_or(0); }

template <typename T>
T __shfl_sync(uint64_t, T value, int lane, int width = warpSize) {
  using emulator::bits_as;
  return bits_as<T>(emulator::exchange(bits_as<uint64_t>(value), lane & (width - 1), width));
}

template <typename T>
T __shfl_down_sync(uint64_t mask, T value, unsigned delta, int width = warpSize) {
  const int lane = emulator::lane_in(width);
  return __shfl_sync(mask, value, lane + delta < unsigned(width) ? lane + delta : lane, width);
}

// Both arguments have one type, as mixing them picks different overloads under CUDA and HIP.
template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
#define __expf expf  // glibc declares this name but does not export it
inline float __fdividef(float a, float b) { return a / b; }

const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

template <typename Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int threads,
                                                          size_t) {
  *blocks = 1024 / threads;
  return cudaSuccess;
}

template <typename Parameters>
cudaError_t cudaLaunchKernel(void (*kernel)(Parameters), dim3 grid, dim3 block, void** arguments,
                             size_t, cudaStream_t) {
  static_assert(sizeof(Parameters) <= 4096, "too large for a kernel's parameters");
  return emulator::launch(grid, block, [&] { kernel(*static_cast<Parameters*>(arguments[0])); });
}
