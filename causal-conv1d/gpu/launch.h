// Launching a kernel, and what a launch plan may ask of the device.
#pragma once

#include <algorithm>
#include <atomic>
#include <limits>
#include <stdexcept>
#include <string>

#include "../backend.h"
#include "vendor.h"

#ifndef THREADS
#define THREADS 7
#endif

namespace causal_conv1d::gpu {

// Threads in every block: whole waves on any card.
constexpr int kThreadBits = THREADS;
constexpr int kThreads = 1 << kThreadBits;

template <typename Integer>
CONV_INLINE constexpr Integer ceil_div(Integer value, std::common_type_t<Integer> divisor) {
  return (value + divisor - 1) / divisor;
}

// The exponent of the least power of two that reaches `value`, or that reaches `limit`.
inline int ceil_log2(int64_t value, int limit) {
  int exponent = 0;
  while ((1 << exponent) < std::min<int64_t>(value, limit)) ++exponent;
  return exponent;
}

CONV_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

inline void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("causal_conv1d: ") + cudaGetErrorString(error));
  }
}

// Asks once for each device. Each caller's lambda has its own type, and so its own answers.
template <typename Ask>
int remember(int device, Ask ask) {
  constexpr int kDevices = 64;
  static std::atomic<int> answers_plus_one[kDevices];
  if (device >= kDevices) return ask();
  if (answers_plus_one[device] == 0) answers_plus_one[device] = ask() + 1;
  return answers_plus_one[device] - 1;
}

// How many blocks of a kernel the whole device runs at once.
template <auto kKernel>
int resident_blocks(const Context& context) {
  return remember(context.device, [&] {
    int units = 0, blocks = 0;
    check(cudaDeviceGetAttribute(&units, cudaDevAttrMultiProcessorCount, context.device));
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kKernel, kThreads, 0));
    return units * std::max(blocks, 1);
  });
}

template <auto kKernel, typename Args>
void launch(int64_t blocks, const Args& args, const Context& context) {
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int32_t>::max()) {
    throw std::runtime_error("x is too large: it needs " + std::to_string(blocks) + " blocks");
  }
  const bool early = remember(context.device, [] { return can_launch_early(kKernel); });
  check(launch_kernel(kKernel, dim3(static_cast<unsigned>(blocks)), dim3(kThreads), args,
                      static_cast<cudaStream_t>(context.stream), early && TUNE("pdl", 1)));
}

}  // namespace causal_conv1d::gpu
