// The blocks that a plan may count on an SM to hold at once. Each kernel states here the most
// registers and shared memory that an instance takes, and tools/check_cuda.py holds it to that.
#pragma once

#include "plan.h"

namespace causal_conv1d::gpu {

constexpr int kSmRegisters = 1 << 16, kMaxRegisters = 255;

// No more than `tuned`, and no more than fit. Hopper's plans were timed with `tuned`, and AMD's
// come from its compiler's report, so those stand. No card's limit on blocks is below its threads'.
inline int fitting_blocks(int tuned, int registers, int shared_bytes, const Card& card) {
  if (card.is_amd() || (card.capability == 90 && card.code_capability == 90)) return tuned;
  const SmLimits sm = limits_of(card.capability);
  const int by_registers = kSmRegisters / (ceil_div(registers, 8) * 8 * kThreads);
  const int block_bytes = ceil_div(std::max(shared_bytes + sm.reserved_bytes, 1), 256) * 256;
  return std::min({tuned, by_registers, sm.shared_kib * 1024 / block_bytes, sm.threads / kThreads});
}

// What a launch bound of `min_blocks` leaves a thread. Code without cp.async has no bounds.
inline int bounded_registers(int min_blocks, const Card& card) {
  return card.has_async_copy() ? kSmRegisters / kThreads / min_blocks / 8 * 8 : kMaxRegisters;
}

constexpr int block_reduce_bytes(int sums) { return sums * (kThreads + 1) * sizeof(float); }

// Of a TokenPipeline whose threads take `values` of `dtype` from each token.
inline int pipeline_bytes(int values, DType dtype, const Card& card) {
  return card.has_async_copy() * kPipelineStages * kChunkTokens * kThreads * values *
         size_of(dtype);
}

// Each of the following reads only the launch's keys. Where a kernel has no launch bound, its
// registers are the most that ptxas gives it on any card.

inline int resident_blocks(const ChannelLastForward& launch, const Card& card) {
  const Fusion fusion = static_cast<Fusion>(launch.keys[2]);
  const int registers = bounded_registers(channel_last_forward_min_blocks(fusion), card);
  const int shared =
      pipeline_bytes(launch.keys[1] * traits_of(fusion).slices, launch.keys.dtype, card);
  return fitting_blocks(card.resident.channel_last_forward, registers, shared, card);
}

// `streams` are the slices of `x`, and `dout`.
inline int channel_last_backward_blocks(const Keys& keys, int streams, int other_bytes, int bound,
                                        const Card& card) {
  const int taps = keys[0], channels = keys[1];
  const int shared = pipeline_bytes(channels * streams, keys.dtype, card) +
                     block_reduce_bytes(channels * (taps + 1)) + other_bytes;
  const int tuned = bound < kChannelLastBackwardMinBlocks && !card.is_amd()
                        ? bound
                        : card.resident.channel_last_backward[taps * channels > 8];
  return fitting_blocks(tuned, bounded_registers(bound, card), shared, card);
}

inline int resident_blocks(const ChannelLastFastBackward& launch, const Card& card) {
  const Keys& keys = launch.keys;
  const Fusion fusion = static_cast<Fusion>(keys[4]);
  const int douts = keys[3] ? 2 : 1;  // a transposed one takes twice the room
  const int offset_bytes =
      static_cast<Varlen>(keys[2]) == Varlen::kCuSeqlens ? 4 * kMaxSharedOffsets : 0;
  return channel_last_backward_blocks(
      keys, traits_of(fusion).slices + douts, offset_bytes,
      fast_backward_min_blocks(keys[0], keys[1], fusion, card.code_capability), card);
}

inline int resident_blocks(const ChannelLastBackward& launch, const Card& card) {
  const int slices = traits_of(static_cast<Fusion>(launch.keys[2])).slices;
  return channel_last_backward_blocks(launch.keys, slices + 1, 0, kChannelLastBackwardMinBlocks,
                                      card);
}

// The wide kernels hold the weights of a block's lanes, and the backward its sums too.
inline int wide_blocks(int bound, int other_bytes, const Keys& keys, const Card& card) {
  const int shared =
      std::max(keys[0], kSmallChunkWindow) * (kWideLanes * keys[1] + 2) * 4 + other_bytes;
  return fitting_blocks(bound, bounded_registers(bound, card), shared, card);
}

inline int resident_blocks(const ChannelLastWideForward& launch, const Card& card) {
  const Keys& keys = launch.keys;
  return wide_blocks(wide_forward_min_blocks(keys[0], keys[1]),
                     pipeline_bytes(keys[1], keys.dtype, card), keys, card);
}

inline int resident_blocks(const ChannelLastWideBackward& launch, const Card& card) {
  const Keys& keys = launch.keys;
  const int bound = wide_backward_min_blocks(
      keys.dtype, keys[0], keys[1], static_cast<Activation>(keys[2]), card.code_capability);
  return wide_blocks(bound, block_reduce_bytes((keys[0] + 1) * keys[1]), keys, card);
}

inline int resident_blocks(const ChannelFirstBackward& launch, const Card& card) {
  const int taps = launch.keys[0];
  const bool is_async = card.has_async_copy();
  const bool is_bounded = is_async && static_cast<Path>(launch.keys[1]) == Path::kFast;
  const int registers = is_bounded  ? bounded_registers(kChannelFirstBackwardMinBlocks, card)
                        : taps == 4 ? 96
                                    : 128;
  const int dsum_bytes = 4 * std::min(taps, kMaxVecBytes / size_of(launch.keys.dtype));
  const int thread_bytes =
      is_async ? kRoundsInFlight * (dsum_bytes + 2 * kMaxVecBytes) : 2 * dsum_bytes;
  return fitting_blocks(card.resident.channel_first_backward[taps / kSmallStencil - 1], registers,
                        kThreads * thread_bytes + block_reduce_bytes(taps + 1), card);
}

constexpr int kStagedTileBytes = kThreads * kLaneElements * sizeof(float);

inline int resident_blocks(const Staged<false>&, const Card& card) {
  return fitting_blocks(card.resident.staged_forward, 128, kStagedTileBytes, card);
}

inline int resident_blocks(const Staged<true>& launch, const Card& card) {
  const int shared = 2 * kStagedTileBytes + block_reduce_bytes(launch.keys[0] + 1);
  return fitting_blocks(card.resident.staged_backward, 168, shared, card);
}

inline int resident_blocks(const GenericBackward&, const Card& card) {
  const int shared = kGenericBackwardFloats * sizeof(float) + block_reduce_bytes(1);
  return fitting_blocks(card.resident.generic_backward, 128, shared, card);
}

inline int resident_blocks(const ReduceFilterGradient&, const Card& card) {
  return fitting_blocks(card.resident.filter_gradient, 48, block_reduce_bytes(1), card);
}

}  // namespace causal_conv1d::gpu
