// Feeds the backward its vectors of `x` and `dout` through a ring buffer in shared memory.
//
// The lanes of a channel take its split one round at a time, from its end to its start. The rounds
// that follow are in flight meanwhile, and a thread finds its vector's history in the slots of its
// neighbours.
#pragma once

#include "../common/indexing.h"
#include "inputs.h"

namespace causal_conv1d::gpu {

constexpr int kRingSlots = kRingRounds * kThreads;

// `first` is the vector's first token, and negative where it sticks out of the sequence.
struct VecPlace {
  int batch, first;
};

// One channel of a tensor.
template <typename T>
struct ChannelPointer {
  T* first;
  int batch_stride;

  CONV_DEVICE ChannelPointer(const View& view, int64_t channel)
      : first(opaque(view.at<T>(0, channel, 0))),
        batch_stride(static_cast<int>(view.batch_stride)) {}
  CONV_DEVICE T* operator[](VecPlace place) const {
    return first + (place.batch * batch_stride + place.first);
  }
};

// An index counts vectors from the start of the block's split. The ring also reads kHalo vectors
// before the split, for their inputs, and computes kHalo after it, for their dsums.
template <typename T, int kHalo, bool kAligned>
class VecRing {
 public:
  static constexpr int kTensors = 2;
  using Tiling = ChannelFirstBackward::Tiling;

  CONV_DEVICE VecRing(const Conv& conv, const Tiling& tiling,
                      const ChannelPointer<T> (&sources)[kTensors])
      : tiling_(tiling),
        sources_(sources),
        lanes_(1 << tiling.grid.lane_bits),
        size_(tiling.rounds * lanes_),
        start_(split_in(tiling.grid) * size_),
        channel_offset_(
            opaque(static_cast<uint32_t>(channel_in(tiling.grid) * conv.x.channel_stride))),
        batch_stride_(static_cast<uint32_t>(conv.x.batch_stride)) {
    alignas(kMaxVecBytes) __shared__ Slot slots[kTensors * kRingSlots];
    slots_ = own_part_of(slots);
    low_ = max(-kHalo, -start_);
    const bool has_channel = channel_in(tiling.grid) < conv.channels;
    high_ = has_channel ? min(size_ + kHalo, tiling.channel_vecs - start_) : low_;
    index_ = size_ + lane_in(tiling.grid);  // the first round is the halo's
#pragma unroll
    for (int round = 0; round < kRingRounds; ++round) fetch(index_ - round * lanes_);
  }

  // Calls `first(index, place)` and, after a barrier, `second(index, place)` for each of this
  // thread's vectors. `first` may read its own round and the next, so the ring waits for both.
  // After the barrier nobody reads the round any more, and its slots are filled again.
  template <typename First, typename Second>
  CONV_DEVICE void run(First first, Second second) {
    wait_for_rounds<kRingRounds - 2>();
#pragma unroll 1
    for (; index_ >= 0; index_ -= lanes_) {
      const VecPlace place = place_of(index_);
      const bool exists = index_ < high_ && holds_token(place);
      if (exists) first(index_, place);
      wait_for_rounds<kRingRounds - 3>();
      fetch(index_ - kRingRounds * lanes_);
      if (exists) second(index_, place);
    }
  }

  // False in the halo.
  CONV_DEVICE bool owns(int index) const { return index < size_; }

  // The max lets the compiler see that an aligned vector is whole.
  CONV_DEVICE VecBounds bounds(VecPlace place) const {
    const int rest = tiling_.length - place.first;
    return kAligned ? VecBounds{0, max(rest, kVecSize<T>)} : VecBounds{-place.first, rest};
  }

  // This channel's part of an array of kRingSlots in shared memory.
  template <typename Element>
  CONV_DEVICE Element* own_part_of(Element* slots) const {
    return opaque_shared(slots + (threadIdx.x - lane_in(tiling_.grid)) * kRingRounds);
  }

  // Where vector `index` is kept in such a part.
  CONV_DEVICE int slot(int index) const { return index & (kRingRounds * lanes_ - 1); }

  CONV_DEVICE T* at(int tensor, int index) const {
    return reinterpret_cast<T*>(slots_ + slot(index) + tensor * kRingSlots);
  }

 private:
  using Slot = Vec<T, kVecSize<T>>;

  CONV_DEVICE VecPlace place_of(int index) const {
    const uint32_t batch = tiling_.sequence_vecs.quotient(start_ + index);
    const int nth = tiling_.sequence_vecs.remainder(start_ + index);
    const int misalignment = kAligned ? 0 : (channel_offset_ + batch * batch_stride_) % kVecSize<T>;
    return {static_cast<int>(batch), nth * kVecSize<T> - misalignment};
  }

  // Every sequence is given as many vectors as the worst aligned needs, so its last may be empty.
  CONV_DEVICE bool holds_token(VecPlace place) const {
    return kAligned || place.first < tiling_.length;
  }

  // Without cp.async, a vector waits in registers until the next fetch stores it.
  CONV_DEVICE void fetch(int index) {
    store_held();
    const VecPlace place = place_of(index);
    if (index >= low_ && index < high_ && holds_token(place)) {
#pragma unroll
      for (int tensor = 0; tensor < kTensors; ++tensor) {
        if constexpr (AsyncCopy::kAvailable)
          AsyncCopy::start<kMaxVecBytes>(at(tensor, index), sources_[tensor][place]);
        if constexpr (!AsyncCopy::kAvailable) held_[tensor] = Slot::load(sources_[tensor][place]);
      }
    }
    AsyncCopy::commit_group();
    held_index_ = index;
    holds_ = !AsyncCopy::kAvailable;
  }

  CONV_DEVICE void store_held() {
#pragma unroll
    for (int tensor = 0; tensor < kTensors; ++tensor) {
      if (holds_) held_[tensor].store(at(tensor, held_index_));
    }
    holds_ = false;
  }

  // Afterwards the whole block sees every round but the newest kPending.
  template <int kPending>
  CONV_DEVICE void wait_for_rounds() {
    AsyncCopy::wait<kPending>();
    __syncthreads();
  }

  const Tiling& tiling_;
  const ChannelPointer<T> (&sources_)[kTensors];
  const int lanes_, size_, start_;
  const uint32_t channel_offset_, batch_stride_;  // only their low bits matter
  int low_, high_;                                // the vectors that are read
  int index_;
  Slot* slots_;
  Slot held_[kTensors] = {};
  int held_index_ = 0;
  bool holds_ = false;
};

}  // namespace causal_conv1d::gpu
