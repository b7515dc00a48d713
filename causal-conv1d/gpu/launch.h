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

// Divides a number below 2^31 with a multiply and a shift.
struct Divisor {
  uint32_t value, magic;
  int shift;

  explicit Divisor(int64_t divisor = 1) : value(static_cast<uint32_t>(divisor)), shift(31) {
    while (int64_t{1} << (shift - 31) < value) ++shift;
    magic = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift, value));
  }

  CONV_DEVICE uint32_t quotient(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * magic >> shift);
  }
  CONV_DEVICE uint32_t remainder(uint32_t number) const {
    return number - quotient(number) * value;
  }
};

CONV_DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// Neighbouring threads own neighbouring channels, or groups of channels, of one item. A block is
// 2^bits of them wide, and as many items deep as fill it.
struct ItemGrid {
  int bits;
  Divisor across;

  ItemGrid(int64_t channels, int widest_block)
      : bits(ceil_log2(channels, widest_block)), across(ceil_div(channels, 1 << bits)) {}

  CONV_INLINE int items_per_block() const { return kThreads >> bits; }
  int64_t blocks_down(int64_t items) const { return ceil_div(items, items_per_block()); }
  int64_t blocks(int64_t items) const { return across.value * blocks_down(items); }

  CONV_DEVICE uint32_t block_down() const { return across.quotient(blockIdx.x); }
  CONV_DEVICE int item_in_block() const { return threadIdx.x >> bits; }
  CONV_DEVICE int64_t item() const {
    return int64_t{block_down()} << (kThreadBits - bits) | item_in_block();
  }
  CONV_DEVICE int64_t channel() const {
    return int64_t{across.remainder(blockIdx.x)} << bits | (threadIdx.x & ((1 << bits) - 1));
  }
};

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
                      static_cast<cudaStream_t>(context.stream), early && TUNE("pdl", 1)));
}

}  // namespace causal_conv1d::gpu
