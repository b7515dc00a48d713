// Launching a kernel, and what a launch plan may ask of the device.
#pragma once

#include <algorithm>
#include <atomic>
#include <limits>
#include <stdexcept>
#include <string>

#include "../backend.h"
#include "grid.h"

namespace causal_conv1d::gpu {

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

inline int compute_units(const Context& context) {
  return remember(context.device, [&] {
    int units = 0;
    check(cudaDeviceGetAttribute(&units, cudaDevAttrMultiProcessorCount, context.device));
    return units;
  });
}

// How many blocks of a kernel the whole device runs at once.
template <auto kKernel>
int resident_blocks(const Context& context) {
  return compute_units(context) * remember(context.device, [&] {
           int blocks = 0;
           check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kKernel, kThreads, 0));
           return std::max(blocks, 1);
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
                      static_cast<cudaStream_t>(context.stream), early));
}

}  // namespace causal_conv1d::gpu
