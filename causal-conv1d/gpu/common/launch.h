// Launching a kernel, and what a launch plan may ask of the device.
#pragma once

#include <algorithm>
#include <atomic>
#include <limits>
#include <stdexcept>
#include <string>

#include "../../backend.h"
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

template <cudaDeviceAttr kAttribute>
int attribute(const Context& context) {
  return remember(context.device, [&] {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, kAttribute, context.device));
    return value;
  });
}

inline int sm_count(const Context& context) {
  return attribute<cudaDevAttrMultiProcessorCount>(context);
}

// Each compute unit's share of the lines. A line is one channel of one row.
inline int64_t lines_of_unit(const Conv& conv, const Context& context) {
  return conv.batch_size * conv.channels / sm_count(context);
}

// Whether the card's memory is slow enough that a plan may spend instructions to suit it better.
// For each 16-bit element moved, an H100 has 0.16 cycles of a compute unit and gains by that. An
// H200 has 0.11 and loses.
inline bool has_cycles_to_spare(DType dtype, const Context& context) {
  const double cycles = 1.0 * sm_count(context) * attribute<cudaDevAttrClockRate>(context);
  const double bytes = 2.0 * attribute<cudaDevAttrMemoryClockRate>(context) *
                       attribute<cudaDevAttrGlobalMemoryBusWidth>(context) / 8;
  return cycles * size_of(dtype) > 0.13 * bytes;
}

// How many blocks of a kernel the whole device runs at once.
template <auto kKernel>
int resident_blocks(const Context& context) {
  return sm_count(context) * remember(context.device, [&] {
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
  const bool early = remember(context.device, [] { return supports_pdl(kKernel); });
  check(launch_kernel(kKernel, dim3(static_cast<unsigned>(blocks)), dim3(kThreads), args,
                      static_cast<cudaStream_t>(context.stream), early));
}

}  // namespace causal_conv1d::gpu
